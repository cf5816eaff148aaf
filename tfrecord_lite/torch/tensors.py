"""NumPy batches as tensors, and `Ragged` and `Sparse` that hold tensors."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from itertools import pairwise
from operator import methodcaller
from typing import Any

import numpy as np
import torch

from ..limits import whole_number
from ..schema.dtypes import to_default
from ..schema.ragged import Ragged, Sparse


def to_tensors(value: Any) -> Any:
    """Numeric arrays become tensors that share their memory, and object arrays lists."""
    if isinstance(value, np.ndarray):
        return _from_array(value)
    if type(value) is Ragged:
        return TensorRagged(to_tensors(value.values), to_tensors(value.row_splits))
    if type(value) is Sparse:
        return TensorSparse(*map(to_tensors, (value.indices, value.values, value.dense_shape)))
    if isinstance(value, dict):
        return {key: to_tensors(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(to_tensors, value))
    return type(value)(map(to_tensors, value)) if type(value) in (list, tuple) else value


def _from_array(array: np.ndarray) -> Any:
    if array.dtype.kind not in "biufc":
        holds_arrays = array.size and isinstance(array.flat[0], np.ndarray)
        return to_tensors(array.tolist()) if holds_arrays else array.tolist()
    if not (array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


class _Movable:
    """Gives `to` and `pin_memory` to a class whose attributes are `values` and positions."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """As `Tensor.to`. A dtype applies to the values alone."""

        def move(positions: torch.Tensor) -> torch.Tensor:
            device = positions.new_empty(0).to(*args, **kwargs).device
            return positions.to(device, non_blocking=kwargs.get("non_blocking", False))

        return self._changed(methodcaller("to", *args, **kwargs), move)

    def pin_memory(self) -> Any:
        return self._changed(methodcaller("pin_memory"), methodcaller("pin_memory"))

    def _changed(self, values: Callable[[Any], Any], positions: Callable[[Any], Any]) -> Any:
        changed = copy(self)
        for name, part in vars(self).items():
            setattr(changed, name, _each_tensor(part, values if name == "values" else positions))
        return changed


def _each_tensor(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_each_tensor(item, change) for item in value]
    return change(value) if isinstance(value, torch.Tensor | TensorRagged) else value


class TensorRagged(Ragged, _Movable):
    """A `Ragged` whose parts are tensors. Values that are bytes or text are a list."""

    def __init__(self, values: Any, row_splits: torch.Tensor) -> None:
        self.values, self.row_splits = values, row_splits

    @property
    def dtype(self) -> Any:
        """The dtype of the innermost values, or `object` if they are a list."""
        return object if isinstance(self.values, list) else self.values.dtype

    def __getitem__(self, index: Any) -> Any:
        splits = self.row_splits
        if not isinstance(index, slice) and np.ndim(index) == 0:
            row = self._row_at(index)
            return self.values[int(splits[row]) : int(splits[row + 1])]
        rows = index.cpu().numpy() if isinstance(index, torch.Tensor) else index
        chosen = Ragged(np.arange(len(self.values)), splits.cpu().numpy())[rows]
        if isinstance(self.values, list):
            values = [self.values[place] for place in chosen.values.tolist()]
        else:
            values = self.values[torch.from_numpy(chosen.values)]
        return TensorRagged(values, torch.from_numpy(chosen.row_splits).to(splits.device))

    def to_list(self) -> list[Any]:
        values = _each_tensor(
            self.values, lambda v: v.to_list() if isinstance(v, Ragged) else v.tolist()
        )
        return [values[start:stop] for start, stop in pairwise(self.row_splits.tolist())]

    def to_dense(self, fill: Any = None, length: int | None = None) -> Any:
        """As `Ragged.to_dense`, but a tensor on the values' device. For strings, lists."""
        values = self.values.to_dense(fill) if isinstance(self.values, Ragged) else self.values
        if isinstance(values, list):
            ragged = Ragged(np.array(values, object), self.row_splits.cpu().numpy())
            return ragged.to_dense(fill, length).tolist()
        splits = self.row_splits.to(values.device).long()
        if length is None:
            length = int(self.lengths.max()) if len(self) else 0
        columns = torch.arange(whole_number("length", length), device=values.device)
        places = splits[:-1, None] + columns
        is_value = places < splits[1:, None]
        dense = values.new_full((*places.shape, *values.shape[1:]), _as_fill(fill, values))
        dense[is_value] = values[places[is_value]]
        return dense


class TensorSparse(Sparse, _Movable):
    """A `Sparse` whose parts are tensors. Values that are bytes or text are a list."""

    def __init__(self, indices: torch.Tensor, values: Any, dense_shape: torch.Tensor) -> None:
        self.indices, self.values, self.dense_shape = indices, values, dense_shape

    def to_dense(self, fill: Any = None) -> Any:
        """A tensor with `fill` or zeros in the gaps. For strings, nested lists."""
        if isinstance(self.values, list):
            indices, values = self.indices.cpu().numpy(), np.array(self.values, object)
            return Sparse(indices, values, self.dense_shape.tolist()).to_dense(fill).tolist()
        dense = self.values.new_full(self.dense_shape.tolist(), _as_fill(fill, self.values))
        dense[tuple(self.indices.T)] = self.values
        return dense


def _as_fill(fill: Any, values: torch.Tensor) -> Any:
    """Torch would cut 0.5 to 0 without a word."""
    if fill is None or values.is_floating_point() or values.is_complex():
        return fill or 0
    number = fill.item() if isinstance(fill, torch.Tensor) else fill
    return to_default(number, np.dtype(str(values.dtype).removeprefix("torch."))).item()

"""What a reader is given: files, or Datasets with their own schemas and transforms."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

from ..codec.decode.decoder import Decoded, Decoder
from ..errors import no_such_key
from ..inference.schemas import decoder_for
from ..records.finding import Source
from ..records.frame_reader import Framing, OnDamage
from ..records.numbered import Records, concatenated, open_records
from ..storage.files import File
from .options import OnError, Settings
from .reader import Reader

Transform: TypeAlias = Callable[[Any], Any]

# They say how to open files, which a Dataset has done already.
_OPENING_OPTIONS = ("compression", "split", "max_record_bytes", "max_inflated_bytes", "checksums")


class Part(NamedTuple):
    """Records by number, and how they become what the user gets. A `Dataset` is one.

    `keys` is the list of keys that it was given in place of a schema, if any. `place` is that of
    its source in the user's list, for errors.
    """

    records: Records
    decoder: Decoder
    transform: Transform | None = None
    keys: list[str] | None = None
    origin: bool = False
    ragged: Sequence[str] = ()
    place: int = 0

    def is_like(self, other: Part) -> bool:
        """Whether the records of both can be decoded and transformed as one."""
        return self.decoder.is_like(other.decoder) and self.transform == other.transform

    def decoded(self, on_error: OnError = "raise") -> Iterator[Decoded]:
        """All its records in order, in blocks, before any transform."""
        settings = Settings(checksums=self.records.checksums, on_error=on_error, origin=self.origin)
        return Reader(self.records, settings).decoded(self.decoder)

    def only(self, keys: Sequence[str]) -> Part:
        """The same records, with no transform, of which only these keys are decoded."""
        _require_all(keys, [column.name for column in self.decoder.columns], "the schema")
        decoder = self.decoder.only(keys)
        stored = {request.key for column in decoder.columns for request in column.requests()}
        return Part(
            self.records.only(stored), decoder, None, list(keys), self.origin, (), self.place
        )

    def with_schema(self, schema: Any) -> Part:
        """The same records as a reader gives them that has a `checked_schema` of its own."""
        if schema is None:
            return self
        if isinstance(schema, list):
            if self.transform is None:
                return self.only(schema)
            ragged = [key for key in self.ragged if key in schema]
            return self._replace(transform=partial(_keeping, schema, self.transform), ragged=ragged)
        if self.transform is not None or not self.records.are_frames:
            raise ValueError(
                "a Dataset with steps or a transform is decoded by its own schema: give schema "
                "to Dataset(...), or a list of keys here"
            )
        decoder = decoder_for(self.records, schema, Framing(), None)
        return self._replace(decoder=decoder, keys=None, ragged=())


def apply_transform(
    transform: Transform, value: Any, name: str = "transform", noun: str = "record"
) -> Any:
    try:
        result = transform(value)
    except StopIteration as error:  # The caller would take it for the end of the records.
        raise RuntimeError(f"the {name} raised StopIteration") from error
    if result is None:
        raise TypeError(f"the {name} returned None: it should return the {noun}")
    return result


def _keeping(keys: list[str], transform: Transform, record: Any) -> dict[str, Any]:
    result = apply_transform(transform, record)
    _require_all(keys, list(result) if isinstance(result, dict) else [], "the transform's result")
    return {key: result[key] for key in keys}


def _require_all(keys: Sequence[str], names: list[str], owner: str) -> None:
    for key in keys:
        if key not in names:
            raise no_such_key(f"{owner} has no key", key, names)


def open_part(
    files: Sequence[File],
    schema: Any,
    settings: Settings,
    sample: int | None,
    on_damage: OnDamage,
    **options: Any,
) -> Part:
    """The records of any files by number. The `options` are those of `open_records`."""
    infer = partial(decoder_for, schema=schema, framing=settings.framing, sample=sample)
    # A schema's errors should come before the work, but not at the price of a second download.
    decoder = None if any(file.access == "remote" for file in files) else infer(files)
    records = open_records(files, settings.framing, settings.cache, on_damage, **options)
    is_copied = all(file.access == "local" for file in records.files)
    decoder = decoder or infer(records if is_copied else files)
    keys = schema if isinstance(schema, list) else None
    return Part(records, decoder, keys=keys, origin=settings.origin)


class DatasetBase:
    """The base of `Dataset`, by which the readers know one."""

    _part: Part


AnySource: TypeAlias = Source | DatasetBase | Sequence[DatasetBase]


class OpenSource(NamedTuple):
    """A source's files. Or, for Datasets, all their records in turn and a part for each."""

    data: Records | Sequence[File]
    parts: Sequence[Part] = ()

    def as_part(self, decoder: Any, origin: bool = False) -> Part:
        """The data under this decoder alone. To a collator, files are as good as records."""
        return Part(cast(Records, self.data), decoder, origin=origin)


def open_source(source: Any, settings: Settings, is_alone: bool = True) -> OpenSource:
    """Find a source's files, or take its Datasets apart. One with `origin` sets that option.

    Unless `is_alone`, the settings are for other sources too, so a Dataset may leave some unused.
    """
    listed = list(source) if isinstance(source, list | tuple) else [source]
    if not (datasets := [each for each in listed if isinstance(each, DatasetBase)]):
        files = settings.files(source)
        if settings.epochs not in (0, 1):
            require_repeatable(files, "a second epoch")
        return OpenSource(files)
    if len(datasets) < len(listed):
        raise TypeError("a list holds files or Datasets, not both: open the files as a Dataset too")
    for name in _OPENING_OPTIONS if is_alone else ():
        if getattr(settings, name) != getattr(Settings, name):
            raise ValueError(f"a Dataset is open already: give {name} to Dataset(...)")
    parts = [_part_of(dataset)._replace(place=place) for place, dataset in enumerate(datasets)]
    settings.origin |= any(part.origin for part in parts)
    return OpenSource(concatenated([part.records for part in parts]), parts)


def _part_of(dataset: DatasetBase) -> Part:
    for method in "__getitem__", "__getitems__", "__len__":
        if getattr(type(dataset), method).__module__ != f"{__package__}.dataset":
            raise TypeError(
                f"a Dataset is read in blocks here, which would bypass {type(dataset).__name__}."
                f"{method}. Use a transform or a subset for it, or a DataLoader."
            )
    return dataset._part


def require_repeatable(files: Sequence[File], purpose: str) -> None:
    for file in files:
        if file.access == "once":
            raise ValueError(f"{file.name} can be read only once, and {purpose} needs it again")

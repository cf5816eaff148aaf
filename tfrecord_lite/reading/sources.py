"""Opening what a reader is given: files, or Datasets with their own schemas and transforms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from ..codec.decode.decoder import Decoded, Decoder, concatenate, is_message_class
from ..errors import no_such_key
from ..inference.schemas import decoder_for, is_declared, to_names
from ..records.finding import Source
from ..records.frame_reader import Framing, OnDamage
from ..records.numbered import Concatenation, Records, concatenated
from ..records.opening import open_records
from ..storage.files import File
from .collate import Collator, Transform, apply_transform, require_keys, sample_of, to_keys
from .mixtures import MixtureCollator
from .options import OnError, Settings
from .reader import Reader

# They say how to open files, which a Dataset has done already.
_OPENING_OPTIONS = ("compression", "split", "max_record_bytes", "max_inflated_bytes", "checksums")


class Part(NamedTuple):
    """Records by number, and how they become what the user gets. A `Dataset` is one.

    `keys` is the list of keys that it was given in place of a schema, if any.
    """

    records: Records
    decoder: Decoder
    transform: Transform | None = None
    keys: list[str] | None = None
    origin: bool = False
    ragged: Sequence[str] = ()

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
        return Part(self.records.only(stored), decoder, None, list(keys), self.origin)

    def with_schema(self, schema: Any) -> Part:
        """The same records as a reader gives them that has a `schema` argument of its own."""
        if schema is None:
            return self
        if not is_inferred(schema):
            if self.transform is not None or not self.records.are_frames:
                raise ValueError(
                    "a Dataset with steps or a transform is decoded by its own schema: give schema "
                    "to Dataset(...), or a list of keys here"
                )
            decoder = decoder_for(self.records, schema, Framing(), None)
            return Part(self.records, decoder, origin=self.origin)
        keys = to_names(schema) or []
        if self.transform is None:
            return self.only(keys)
        ragged = [key for key in self.ragged if key in keys]
        return self._replace(transform=partial(_keeping, keys, self.transform), ragged=ragged)


def is_inferred(schema: Any) -> bool:
    """Whether a `schema` argument leaves the features to be inferred: it is None or lists keys."""
    return not (is_declared(schema) or schema is bytes or is_message_class(schema))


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
    keys, framing = to_names(schema) if is_inferred(schema) else None, settings.framing
    infer = partial(decoder_for, schema=schema if keys is None else keys, framing=framing)
    # A schema's errors should come before the work, but not at the price of a second download.
    is_remote = any(file.access == "remote" for file in files)
    decoder = None if is_remote else infer(files, sample=sample)
    records = open_records(files, framing, settings.cache, on_damage, **options)
    is_copied = all(file.access == "local" for file in records.files)
    decoder = decoder or infer(records if is_copied else files, sample=sample)
    return Part(records, decoder, keys=keys, origin=settings.origin)


class DatasetBase:
    """The base of `Dataset`, by which the readers know one."""

    _part: Part


AnySource: TypeAlias = Source | DatasetBase | Sequence[DatasetBase]


@dataclass
class OpenSource:
    """A source whose files have been found.

    Attributes:
        data: The files, or all the parts' records in turn.
        parts: The Datasets, if the source is one or a list of them.
        numbers: The place of each part in the user's list, if that differs from its place here.
    """

    data: Records | Sequence[File]
    parts: list[Part] = field(default_factory=list)
    numbers: list[int] | None = None

    def collator(
        self,
        schema: Any,
        settings: Settings,
        sample: int | None,
        transform: Transform | None = None,
        ragged: Sequence[str] | None = None,
        **options: Any,
    ) -> Collator:
        """What makes records and batches of the data. Decode that with its `decoder`.

        The `options` are those of `Collator`.
        """
        parts, framing = [part.with_schema(schema) for part in self.parts], settings.framing
        if not parts:
            files: Any = self.data  # Here they stand in for records, to be sampled.
            parts = [Part(files, decoder_for(files, schema, framing, sample))]
        for part in parts if settings.origin else ():
            require_keys(part.decoder)
        # A further transform may rename what a Dataset's own has made.
        inherited = [key for part in parts for key in part.ragged if transform is None]
        options["ragged"], first = to_keys(ragged) + inherited, parts[0]

        def sampled(part: Part) -> Decoded | None:
            return sample_of(part.records, part.decoder, framing, settings.origin)

        if all(map(first.is_like, parts[1:])):
            is_tried = (first.transform, transform) != (None, None) and options.get("stack", True)
            samples = list(filter(None, map(sampled, parts[:8]))) if is_tried else []
            tried = concatenate(samples) if samples else None
            return Collator(first.decoder, first.transform, transform, sample=tried, **options)
        assert isinstance(self.data, Concatenation)
        own = [Collator(p.decoder, p.transform, transform, sample=sampled(p)) for p in parts]
        places = self.numbers or range(len(parts))
        return MixtureCollator(own, places, self.data.part_of_file, **options)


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
    if settings.shuffle_buffer is not None:
        raise ValueError(
            "shuffle_buffer is for streamed files. A Dataset is shuffled over all its records: "
            "pass shuffle=True."
        )
    for name in _OPENING_OPTIONS if is_alone else ():
        if getattr(settings, name) != getattr(Settings, name):
            raise ValueError(f"a Dataset is open already: give {name} to Dataset(...)")
    parts = list(map(_part_of, datasets))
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

"""The summary of a dataset that `inspect --json` prints. Users rely on its keys."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from ...conversion.formats.json_values import to_plain
from ...inference.schemas import holds_examples
from ...inference.statistics import Key, Statistics, collect_statistics
from ...inference.values import Content, Detail, Moments, ValueStats, content_of
from ...reading.damage import Reporter
from ...schema.dtypes import KIND_NAMES, Array, Kind
from ...schema.schema import Schema
from ..other_messages import KnownMessage, recognize
from .sampling import Sample


def summarize(sample: Sample) -> tuple[dict[str, Any], Schema | None]:
    """What the sample holds, as JSON values, and a schema if the records are Examples."""
    if has_examples := holds_examples(sample.files, sample.settings.framing):
        detail = Detail.NUMBERS | Detail.CONTENTS
        with Reporter(sample.settings.on_error) as report:
            statistics = collect_statistics(
                sample.events(),
                sample.settings.framing,
                detail=detail,
                allow_mixed=True,
                on_damage=report,
            )
        schema, payload_bytes, message = _suggested_schema(statistics), None, None
    else:
        statistics, schema = Statistics(), None
        payload_bytes, message = _describe_payloads(sample)
    total, is_exact = sample.estimate_total()
    sizes = [file.size for file in sample.files]
    summary = {
        "files": [file.name for file in sample.files],
        "bytes": None if None in sizes else sum(filter(None, sizes)),
        "compression": ", ".join(sorted(sample.compressions)),
        "records": total,
        "records_exact": is_exact,
        "sampled": not sample.is_complete,
        "records_seen": sample.records_seen,
        "files_seen": sample.files_seen,
        "payload": _message_type(statistics) if has_examples else "other",
        "payload_bytes": payload_bytes,
        "message": message and message._asdict(),
        "features": {
            key: _describe_key(statistics, (key, False)) for key in sorted(statistics.context)
        },
        "sequences": {
            key: _describe_key(statistics, (key, True)) for key in sorted(statistics.feature_lists)
        },
        "schema": None if schema is None else json.loads(schema.to_json()),
    }
    return summary, schema


def _message_type(statistics: Statistics) -> str | None:
    if statistics.feature_lists:
        return "SequenceExample"
    return "Example" if statistics.records else None


def _describe_payloads(sample: Sample) -> tuple[list[int], KnownMessage | None]:
    """The range of their sizes, and the type of the first."""
    sizes: list[int] = []
    message = None
    with Reporter(sample.settings.on_error) as report:
        for block in filter(len, report.without_errors(sample.events())):
            if not sizes:
                message = recognize(block[:1].records()[0])
            sizes += int(block.payloads.lengths.min()), int(block.payloads.lengths.max())
            sizes = [min(sizes), max(sizes)]
    return sizes, message


def _suggested_schema(statistics: Statistics) -> Schema:
    """The inferred schema, without the keys of mixed kinds, which no feature can read."""
    schema, mixed = statistics.schema(), statistics.mixed_keys()
    groups = schema.features, schema.sequences
    return Schema(
        *(
            {name: feature for name, feature in group.items() if name not in mixed}
            for group in groups
        )
    )


def _describe_key(statistics: Statistics, key: Key) -> dict[str, Any]:
    name, has_steps = key
    stats, values = statistics.group(has_steps)[name], statistics.values.get(key, ValueStats())
    numbers = [
        to_plain(extreme)
        for kind in (Kind.INT, Kind.FLOAT)
        for extreme in values.ranges.get(kind, [])
    ]
    # JSON has no infinity.
    low, high = (
        number if np.isfinite(number) else str(number)
        for number in (min(numbers, default=0), max(numbers, default=0))
    )
    return {
        "type": " or ".join(KIND_NAMES[kind] for kind in stats.found_kinds()) or "no kind",
        "length": [min(stats.shortest, stats.longest), stats.longest],
        "steps": [stats.fewest_steps, stats.most_steps] if has_steps else None,
        "absent": statistics.records - stats.records,
        "null": stats.nulls,
        "range": [low, high] if numbers else None,
        "nan": values.nans,
        "infinite": values.infinities,
        **_describe_moments(values.moments),
        "counts": None if stats.is_mixed else _describe_counts(values.counts),
        "value_bytes": list(map(int, values.ranges.get(Kind.BYTES, []))) or None,
        "looks_like": _describe_contents(values.contents) or None,
    }


def _describe_moments(moments: Moments | None) -> dict[str, Any]:
    described: dict[str, Any] = dict.fromkeys(
        ["mean", "std", "mean_by_position", "std_by_position"]
    )
    if moments is not None:
        pooled = moments.pooled()
        (described["mean"],), (described["std"],) = _to_list(pooled.mean), _to_list(pooled.std)
        if len(moments.counts) > 1:
            described["mean_by_position"] = _to_list(moments.mean)
            described["std_by_position"] = _to_list(moments.std)
    return described


def _to_list(numbers: Array) -> list[float | None]:
    """JSON has no NaN."""
    return [None if math.isnan(number) else number for number in numbers.tolist()]


def _describe_counts(counts: Counter[Any] | None) -> dict[str, int] | None:
    """The counts of numbers or of text, in the order of the values, which JSON needs as text."""
    described = {}
    for value, count in sorted((counts or {}).items()):
        if not isinstance(value, bytes):
            described[str(np.float32(value) if isinstance(value, float) else value)] = count
        elif content_of(value).format == "text":
            described[value.decode()] = count
        else:
            return None
    return described or None


def _describe_contents(contents: Counter[Content]) -> str:
    """Each format that occurs, with its most common shape."""
    by_format: dict[str, list[Content]] = defaultdict(list)
    for content, _ in contents.most_common():
        by_format[content.format].append(content)
    if "raw" in by_format:  # Some raw bytes are valid text by chance.
        by_format.pop("text", None)
    return ", ".join(
        f"{first} and other sizes" if others else str(first)
        for first, *others in by_format.values()
    )

"""The former name of `opening`, until its callers have moved."""

from typing import Any

from . import numbered
from .cache import Cache
from .opening import open_records, records_if_they_fit

map_any_files = open_records


def map_plain_files(files: Any, framing: Any, report: Any) -> Any:
    return records_if_they_fit(files, framing, Cache(), report)


def fingerprint(files: Any, names: Any) -> str:
    return numbered.fingerprint(files)

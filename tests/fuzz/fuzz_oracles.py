"""The records that foreign files hold, by `json` and `numpy.load` alone.

A record is a dict of nested lists of Python numbers and bytes.
"""

import base64
import codecs
import json
import re
from itertools import pairwise

import numpy as np


def json_records(content):
    encoding = "utf-8"
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    lines = [line.lstrip("\ufeff").strip() for line in re.split("[\r\n]", content.decode(encoding))]
    return [members(json.loads(line, strict=False), "") for line in lines if line]


def members(group, prefix):
    record = {}
    for name, value in group.items():
        record |= under(prefix + name, value)
    return record


def under(key, value):
    """The keys that one JSON value gives."""
    if isinstance(value, list):
        items = [under(key, item) for item in value]
        keys = {key} | {inner for item in items for inner in item}
        return {inner: [item[inner] for item in items if inner in item] for inner in keys}
    if not isinstance(value, dict):
        return {key: [] if value is None else value.encode() if isinstance(value, str) else value}
    if list(value) == ["base64"] and isinstance(value["base64"], str):
        return {key: base64.b64decode(value["base64"])}
    return members(value, key + "/")


def array_columns(names):
    """The columns among arrays with no metadata."""
    names = set(names)
    for name in sorted(names, key=len, reverse=True):
        stem = name.removesuffix(":row_splits")
        if stem != name and stem not in names and stem + ":values" in names:
            names = names - {name, stem + ":values", stem + ":shapes"} | {stem}
    return names


def array_rows(name, arrays, is_strings=False):
    """`arrays` has a function that loads each array."""
    if name in arrays:
        return encoded(arrays[name]().tolist())
    values = array_rows(name + ":values", arrays, is_strings)
    splits = arrays[name + ":row_splits"]().tolist()
    assert splits == sorted(splits) and (splits[0], splits[-1]) == (0, len(values))
    rows = [values[start:end] for start, end in pairwise(splits)]
    return list(map(bytes, rows)) if is_strings and name + ":values" in arrays else rows


def encoded(value):
    if isinstance(value, list):
        return list(map(encoded, value))
    if isinstance(value, np.floating):  # Long doubles stay NumPy's.
        return float(value)
    return value.encode() if isinstance(value, str) else value


def leaves(value):
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list) else [value]

"""Saying what a file is, when it is not a TFRecord file.

A kind of file is listed only if people get it in place of TFRecord data: from a failed download, as
the archive around the data, or as another form of a dataset. Anything else is reported as a damaged
first header "or not a TFRecord file".
"""

from __future__ import annotations

import re

from ..codec.arrays.signatures import image_format
from ..errors import Message, option_hint
from .compression import sniff

HEAD_BYTES = 512
_UNPACK = "Unpack it first."
_CONVERT = "`tfrecord-lite convert` can turn it into one."
# Each has a pattern for the file's first bytes, a name, and advice. The first match counts.
_SIGNATURES = [
    (rb"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` to fetch the data."),
    (rb"(\.\./|/)*(\.git/)?annex/objects/", "a git-annex pointer", "Run `git annex get`."),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--|\?xml|Error>)",
        "an HTML or XML page",
        "The download probably failed or needs a login.",
    ),
    (rb"\0{64}", "nothing but zeros", "It may be a download that was reserved and never filled."),
    (rb"PK\x03\x04.{26,120}?\.npy", "a NumPy .npz (zip) archive", _CONVERT),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"\x04\x22\x4d\x18", "LZ4 data", _UNPACK),
    (rb"\xff\x06\0\0sNaPpY", "Snappy data in its framing format (.sz)", _UNPACK),
    (rb"PAR1", "a Parquet file", _CONVERT),
    (rb"\x93NUMPY", "a NumPy .npy file", _CONVERT),
    (rb"\x80[\x04\x05]\x95|\x80[\x02-\x05][\]}(c]", "a Python pickle", ""),
    # TensorFlow Datasets can prepare a folder in these formats too.
    (rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "an ArrayRecord or Riegeli file", ""),
    # It starts with a 64-bit length as well, so it would pass for a damaged TFRecord file.
    (rb"....\0\0\0\0\{\"[ -~]{8}", "a safetensors file", ""),
    (rb"II\*\0\x08|MM\0\*", "a TIFF image", ""),
]
_TEXT_SIGNATURES = [
    (rb"(\d+ \d+\r?\n)+[\d ]*\r?\Z", "the index of a TFRecord file", "Name the file itself."),
    (rb"(\xef\xbb\xbf)?\s*[\[{]", "JSON text", "`tfrecord-lite convert` reads JSON Lines."),
    (rb"[^\n,]*,[^\n]*\n[^\n,]*,", "CSV text", _CONVERT),
]
_BARE_EXAMPLE = rb"\x0a[\x80-\xff]{0,4}[^\0]\x0a[\x80-\xff]{0,4}[^\0]\x0a"


def describe(head: bytes, compression: str) -> str | None:
    """A message for a file that starts with these bytes, if they are of a known kind."""
    if found := _identify(head, compression):
        name, advice = found
        subject = f"what this {compression} file holds" if compression else "this"
        return f"{subject} looks like {name}, not a TFRecord file." + (advice and " " + advice)
    if re.match(_BARE_EXAMPLE, head):
        return "this looks like a serialized Example with no framing. Use parse_single_example."
    return None


def _identify(head: bytes, compression: str) -> tuple[str, str] | None:
    is_text = len(head) > 3 and not re.search(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]", head)
    for pattern, name, advice in _SIGNATURES + _TEXT_SIGNATURES * is_text:
        if re.match(pattern, head, re.S):
            return name, advice
    if is_text:
        return "text", f"It starts with {head[:60].decode(errors='replace')!r}."
    if inner := sniff(head):
        advice = Message(option_hint("compression", "auto", "Read it with {}."))
        return (
            f"{inner} data",
            "It was compressed twice: unpack it once." if compression else advice,
        )
    if format := image_format(head):
        return f"a {format} image", "`tfrecord-lite convert` takes a folder of images."
    return None

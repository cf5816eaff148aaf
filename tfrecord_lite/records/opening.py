"""From files to `Records`: which are read in place and which from local copies. Also counting."""

from __future__ import annotations

import functools
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from ..errors import CorruptRecordError
from ..progress import SILENT_SECONDS, Progress
from ..storage.fetching import look_then_read
from ..storage.files import File
from ..storage.parallel import REQUESTS, ordered_map
from .blocks import Block
from .cache import Cache, LocalCopies, TooLargeError
from .compression import compression_of, compression_ratio, gzip_trailer_size
from .frame_reader import Framing, OnDamage, for_mapping, map_by_reading, walk_frames
from .index import FileMap, index_ends, indexes_beside, map_without_reading, valid_bounds
from .numbered import FileRecords, Records

_MAPPING_ADVICE = (
    "The remote files are downloaded once to find their records. To avoid that, write indexes "
    "with `tfrecord-lite index`, or give a cache_dir and a max_cache_bytes that holds them."
)
_COUNTING_ADVICE = (
    "The files are read once to count their records. To avoid that, write indexes with "
    "`tfrecord-lite index`"
)
# The most that a deflate stream can shrink its data.
_MAX_GZIP_RATIO = 1032
# The other files are taken to inflate at least 0.8 times as much as the least of 64. For that to be
# wrong the sample has to miss a fifth of the bytes, which has a chance below one in a million.
_SAMPLED_FILES, _SAMPLE_MARGIN = 64, 0.8


def records_if_they_fit(
    files: Sequence[File],
    framing: Framing,
    cache: Cache,
    on_damage: OnDamage,
    is_shown: bool = False,
) -> Records | None:
    """The records of plain local files, and of local copies of all others.

    None if the files must stream: one is a pipe, or the copies would take more than the cache's
    `max_bytes`. That depends on the files alone, so all ranks agree. Payloads of plain local files
    are left to be checked when they are read. `is_shown` shows progress from the start.
    """
    if any(file.access == "once" for file in files):
        return None
    is_copied = [f.access != "local" or bool(compression_of(f, framing.compression)) for f in files]
    originals = [file for file, copied in zip(files, is_copied, strict=True) if copied]
    damage: list[CorruptRecordError] = []
    if _surely_too_large(originals, framing, cache.max_bytes):
        return None
    try:
        copies = LocalCopies(originals, framing, cache)
        made = copies.make(originals, damage.append, cache.max_bytes, is_shown)
    except TooLargeError:
        return None
    for error in damage:
        on_damage(error)
    plain = [file for file, copied in zip(files, is_copied, strict=True) if not copied]
    limit = framing.max_record_bytes
    headers_only = replace(framing, compression="", checks_payloads=False)
    looks = look_then_read(
        plain, lambda n: map_without_reading(plain[n], limit), lambda found: found is None
    )
    with closing(looks):
        maps = ((f, found or map_by_reading(f, headers_only, on_damage)) for f, found in looks)
        made.reverse()  # Each map is dropped as soon as it is joined to the others.
        mapped = (made.pop() if copied else next(maps) for copied in is_copied)
        return FileRecords(mapped, framing.checks_payloads)


def _surely_too_large(files: Sequence[File], framing: Framing, max_bytes: int) -> bool:
    """Whether the files' sizes, or their gzip trailers, show it without copying anything."""
    # Compression adds a little to data that it cannot shrink.
    stored = sum(max(0, (file.size or 0) * 63 // 64 - 1024) for file in files)
    if stored > max_bytes or stored * _MAX_GZIP_RATIO <= max_bytes:
        return stored > max_bytes
    if compression_of(first := files[0], framing.compression) != "gzip":
        return False
    usual_ratio = functools.cache(lambda: compression_ratio(first, "gzip"))

    def stated_size(file: File) -> int:
        if file.access == "serial" or not file.serves_ranges():
            return 0
        # The shards of one set are compressed alike, which saves half of the requests.
        is_sibling = re.sub(r"\d", "", file.name) == re.sub(r"\d", "", first.name)
        is_gzip = is_sibling or compression_of(file, framing.compression) == "gzip"
        return gzip_trailer_size(file) or 0 if is_gzip else 0

    # In an order drawn by their sizes, the first files are a fair sample of the bytes.
    sizes = np.array([file.size or 1 for file in files])
    order = np.argsort(np.random.RandomState(0).exponential(1 / sizes))
    files, sizes, unseen = [files[n] for n in order], sizes[order], sizes.sum()
    total, least, most = 0, np.inf, 0.0
    threads = REQUESTS if first.access == "remote" else 1
    with closing(ordered_map(stated_size, files, threads)) as inflated_sizes:
        for seen, (size, inflated) in enumerate(zip(sizes, inflated_sizes, strict=True), 1):
            # A file that is cut short ends in four random bytes, so a large size must be likely.
            if inflated * len(files) > max_bytes and inflated > 2 * usual_ratio() * size:
                inflated = 0
            total, unseen = total + inflated, unseen - size
            least, most = min(least, inflated / size), max(most, inflated / size)
            is_sampled = seen >= _SAMPLED_FILES
            if total + is_sampled * unseen * least * _SAMPLE_MARGIN > max_bytes:
                return True
            if is_sampled and total + unseen * most <= max_bytes:
                break
    return False


def open_records(
    files: Sequence[File],
    framing: Framing,
    cache: Cache,
    on_damage: OnDamage,
    indexes: Sequence[File | None] | None = None,
    copies_remote: bool = False,
    is_shown: bool = False,
) -> Records:
    """The records of any files. What cannot be read by range is copied, whatever its size.

    Plain remote files are copied if they fit in the cache's `max_bytes`, and it has a folder or
    `copies_remote` is set. `indexes` has the index to use for each file, in place of one beside it.
    """
    in_place = replace(for_mapping(framing), compression="")
    remote_bytes = sum(file.size or 0 for file in files if file.access != "local")
    copies_remote = (copies_remote or bool(cache.folder)) and remote_bytes <= cache.max_bytes

    def look(number: int) -> FileMap | bool:
        """The file's map if that takes no reading, or else whether it can be read in place."""
        file, index = files[number], indexes[number] if indexes else None
        if not file.is_picklable or (copies_remote and file.access != "local"):
            return False
        # An index that fits shows the file to be plain, which saves a request to sniff it.
        may_be_spared = framing.compression in ("auto", "") and not in_place.checks_payloads
        found = may_be_spared and map_without_reading(file, framing.max_record_bytes, index)
        is_plain = found or not compression_of(file, framing.compression)
        return bool(is_plain) and file.serves_ranges() and (found or True)

    def count_if_remote(block: Block) -> None:
        if block.sources[0].access == "remote":
            progress.add(len(block))

    def mapped() -> Iterator[tuple[File, FileMap]]:
        """The copies are made together, so files after the first that needs one wait for them."""
        waiting: list[tuple[File, FileMap | None]] = []
        for original, (file, found) in zip(files, looks, strict=True):
            if found is True:
                found = map_by_reading(file, in_place, on_damage, count_if_remote)
            if found and not waiting:
                yield original, found
            else:
                waiting.append((original, found or None))
        originals = [file for file, found in waiting if found is None]
        copies = LocalCopies(originals, framing, cache)
        made = copies.make(originals, on_damage, is_shown=is_shown)[::-1]
        yield from ((file, found) if found else made.pop() for file, found in waiting)

    looks = look_then_read(files, look, lambda found: found is True, index_ends)
    with closing(looks), Progress(True, "found", SILENT_SECONDS, _MAPPING_ADVICE) as progress:
        return FileRecords(mapped(), framing.checks_payloads)


def count_files(
    files: Sequence[File], cache: Cache, framing: Framing, is_shown: bool, remedy: str = ""
) -> Generator[int]:
    """The number of records of each file, with each damaged place as one.

    `remedy` is the caller's own way to avoid reading the files.
    """
    counts = look_then_read(
        files, lambda n: stored_count(files[n], cache, framing), lambda n: n is None, index_ends
    )
    advice = f"{_COUNTING_ADVICE}{remedy}."
    progress = Progress(True, "counted", 0 if is_shown else SILENT_SECONDS, advice)
    with closing(counts), progress:
        for file, count in counts:
            if count is None:
                count, damage = 0, list[CorruptRecordError]()
                for block in walk_frames(file, for_mapping(framing), damage.append):
                    count += len(block)
                    progress.add(len(block))
                if not damage:
                    cache.store(file, "count", b"%d\n" % count)
                elif not framing.recovers:
                    raise damage[0]
                count += len(damage)
            yield count


def stored_count(file: File, cache: Cache, framing: Framing) -> int | None:
    """The number of records, if it can be had without reading them."""
    if file.known_count is not None:
        return file.known_count
    stored = cache.load(file, "count")
    if stored.endswith(b"\n") and stored[:-1].isdigit():
        return int(stored)
    for index in indexes_beside(file):
        if (bounds := valid_bounds(file, index, framing.compression)) is not None:
            return len(bounds) - 1
    return None

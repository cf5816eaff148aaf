"""From what a user calls a source, and a split of it, to its files in order.

A split has the syntax of TensorFlow Datasets, `train[:90%]+test`. A *term* is one of the parts
between the plus signs. Its slice drops the files that it does not reach, and marks on the others
which records to read.
"""

from __future__ import annotations

import errno
import glob
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from itertools import accumulate
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ..errors import Hint, Message, TFRecordError, did_you_mean, listing, plural, printable, quoted
from ..storage.files import (
    File,
    Location,
    RecordSlice,
    inner_path,
    is_url,
    local_file,
    object_file,
    peeking,
    public_name,
)
from ..storage.parallel import REQUESTS, ordered_map
from .compression import holds_records
from .index import INDEX_SUFFIX
from .names import (
    CACHE_PREFIX,
    SHARD,
    SHARD_PLACE,
    MissingShardError,
    around_numbers,
    is_in_ignored_folder,
    label_partitions,
    path_parts,
    require_all_shards,
    require_one_set_per_name,
    shard_name,
    shard_templates,
)

if TYPE_CHECKING:
    from ..storage.remote import Remote

Source: TypeAlias = Location | IO[bytes] | Iterable["Source"]
System: TypeAlias = "_Local | Remote"
# Gives the number of records of each file, lazily.
CountFiles: TypeAlias = Callable[[Sequence[File]], Generator[int]]

_METADATA = re.compile(
    r"_.*|(README|LICEN[CS]E|NOTICE|CITATION|(MD5|SHA\d*)SUMS|Thumbs\.db|desktop\.ini).*"
    r"|.*\.(idx|index|tfindex)(\.(np[yz]|pkl|pickle|bin|gz))?"
    r"|.*\.(json|pbtxt|txt|md|ya?ml|[ct]sv|crc|md5|sha\d*|labels|bib|lock)",
    re.I | re.S,
)
_TABLE = re.compile(r".*\.[ct]sv", re.I | re.S)
# Hadoop, gsutil, browsers, WinSCP, rclone, Hugging Face and TensorFlow rename a file once it is
# complete. The everyday words count only after another suffix, since `a.part` may be a user's name.
_UNFINISHED = re.compile(
    r".*\.(_COPYING_|gstmp|(cr|op)download|filepart|aria2|incomplete|tempstate\d+)"
    r"|(.*\.[^/\\]+|.*-of-\d+)\.(part|partial|download)",
    re.S,
)
_BOUND = r"\s*(?:(-?\d+(?:_\d+)*(?:\.\d+)?)(%|shard)?\s*)?"
_SLICE = re.compile(rf"([^\[\]]*)\[{_BOUND}(?:(:){_BOUND})?\]")
INFO_NAME = "dataset_info.json"
DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_USUAL_TEMPLATES = None, "", DEFAULT_TEMPLATE
# `mnist-train.tfrecord-00000-of-00001`. A dataset's name has no dash, and a split's may.
_TFDS_SHARD = re.compile(r"[^-]+-(?P<split>.+)\.tfrecords?-(?P<index>\d+)-of-(?P<count>\d+)")


class _Local:
    """Looking for files on this machine, by the methods of `Remote`."""

    is_concurrent = False

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(_expanded(path))

    def file(self, path: str) -> File:
        return local_file(_expanded(path))

    def glob(self, pattern: str) -> list[str]:
        # A folder that exists is not a pattern either: `runs[1]/*.tfrecord` looks in `runs[1]`.
        folder = os.path.dirname(pattern)
        while not os.path.isdir(folder) and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
        pattern = glob.escape(folder) + pattern[len(folder) :]
        return [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]

    def list_folder(self, folder: str) -> list[str]:
        with os.scandir(_expanded(folder)) as entries:
            return [entry.path for entry in entries if not entry.is_dir()]

    def subfolders(self, folder: str) -> list[str]:
        with os.scandir(_expanded(folder)) as entries:
            return [entry.path for entry in entries if entry.is_dir()]

    def look_up(self, names: Sequence[str]) -> None:
        """Only requests gain by being made ahead."""


def _expanded(path: str) -> str:
    return os.path.expanduser(path) if path[:1] == "~" and not os.path.exists(path) else path


def system_for(name: str, storage_options: Mapping[str, Any] | None) -> System:
    if not is_url(name):
        return _Local()
    from ..storage.remote import Remote

    return Remote(name, storage_options)


def resolve(
    source: Any,
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    count: CountFiles | None = None,
) -> list[File]:
    """The files of a source. Having none is a FileNotFoundError. A slice may have to `count`."""
    if isinstance(source, list) and source and all(isinstance(file, File) for file in source):
        return list(source)  # Resolved already. A slice must not be taken twice.
    parts, by_host = source_parts(source), defaultdict(list)
    for name in (part for part in parts if isinstance(part, str)):
        by_host[_host(name)].append(name)
    # Each system remembers what it has listed, and its server is asked for all its names at once.
    systems = {host: system_for(names[0], storage_options) for host, names in by_host.items()}
    for host, names in by_host.items():
        systems[host].look_up([name for name in names if not name.endswith("/")])

    def files_of(split: str | None) -> list[File]:
        files = []
        for part in parts:
            if isinstance(part, str):
                files += _resolve_name(systems[_host(part)], part, split)
            else:
                files.append(part if isinstance(part, File) else object_file(part))
        if not files:
            raise FileNotFoundError("the source is an empty list: it names no file")
        label_partitions(files)
        _label_shards(files, may_be_custom=split is not None)
        return files if split is None else _choose_split(files, split)

    if split is None:
        return files_of(None)
    assert count is not None
    files = [
        file
        for term in parse_split(split)
        for file in _take_slice(files_of(term.name), term, count)
    ]
    if not files:
        raise TFRecordError(f"the split {quoted(split)} is empty: it selects no record.")
    return files


def _host(name: str) -> str:
    if not is_url(name):
        return ""
    return name if "::" in name else "/".join(name.split("/")[:3])


def source_parts(source: Any) -> list[Any]:
    """A source as one flat list of names, `File`s and file objects."""
    # No path holds a zero byte, and every frame does.
    is_data = isinstance(source, bytes) and (b"\0" in source or not source)
    if is_data or isinstance(source, bytearray | memoryview):
        raise TypeError("to read records from bytes in memory, wrap them in io.BytesIO")
    # Some classes of path have a `read` too, which gives the whole file as text.
    if isinstance(source, str | bytes | os.PathLike) and not hasattr(source, "readinto"):
        return [_expanded(os.fsdecode(source))]
    if hasattr(source, "readinto") or hasattr(source, "read"):
        return [source]
    if isinstance(source, Mapping):
        raise TypeError(
            "a source cannot be a dict, whose values would be ignored. To read files in turn, "
            "give a list. To draw by weight, give a loader a list and weights=, or use "
            "mix([read(a), read(b)], weights)."
        )
    if not isinstance(source, Iterable):
        raise TypeError(f"a source is a path, a URL, a binary file or a list, not {source!r}")
    parts = []
    for part in sorted(source) if isinstance(source, set | frozenset) else source:
        if isinstance(part, Mapping | bytes) and not isinstance(source, list | tuple | set):
            raise TypeError(f"a source names files, but this {type(source).__name__} gives records")
        parts += source_parts(part)
    return parts


def _resolve_name(system: System, name: str, split: str | None) -> list[File]:
    if system.is_folder(name):
        return _folder_files(system, name, split)
    # A token in the query may be good for a whole folder, and then goes with each shard.
    path = name.partition("?")[0] if name.startswith(("http://", "https://")) else name
    sharded = shard_templates(path)
    try:
        return [system.file(name)]
    except OSError as error:
        # Windows calls a name with a * invalid, and a store that may not be listed calls a missing
        # object forbidden.
        is_hidden = bool(sharded) and isinstance(error, PermissionError) and is_url(name)
        if not (isinstance(error, FileNotFoundError) or is_hidden or glob.has_magic(name)):
            raise
    if sharded:
        count, templates = sharded
        files = _listed_set(system, count, templates) if path == name else []
        templates = [template + name[len(path) :] for template in templates]
        files = files or _unlisted_set(system, name, count, templates)
        require_all_shards(file.name for file in files)
        return files
    if not glob.has_magic(name):
        raise _not_found(name, "No such file or folder" + _neighbour_advice(name))
    return _matching_files(system, name)


def _matching_files(system: System, pattern: str) -> list[File]:
    matches, inner_pattern = list(system.glob(pattern)), inner_path(pattern)
    kept = [
        name
        for name in matches
        if not is_in_ignored_folder(os.path.dirname(inner_path(name)), inner_pattern)
    ]
    files = _record_files(system, kept, wants_tables=bool(_TABLE.fullmatch(inner_pattern)))
    if not files:
        where = " outside hidden folders and unfinished output" if len(kept) < len(matches) else ""
        raise _not_found(pattern, f"No record file matches{where}")
    require_one_set_per_name(file.name for file in files)
    label_partitions(files, pattern)
    return files


def matching_folders(name: str) -> list[str]:
    """The local folders that a glob or `name@N` stands for, or nothing if it matches a file."""
    count, templates = shard_templates(name) or (0, [])
    patterns = [glob.escape(each).replace(SHARD_PLACE, f"-*-of-{count:05}") for each in templates]
    shards = next(filter(None, map(glob.glob, patterns)), [])
    matches = shards or glob.glob(name)
    folders = sorted(path for path in matches if not is_in_ignored_folder(path, name))
    if os.path.isfile(name) or not all(map(os.path.isdir, folders)):
        return []
    require_one_set_per_name(folders)
    require_all_shards(folders if shards else [])
    return folders


def _folder_files(system: System, folder: str, split: str | None) -> list[File]:
    names = set(system.list_folder(folder))
    by_name = {path_parts(name)[-1]: name for name in names}
    custom = {}
    if info := by_name.get(INFO_NAME):
        before, _, after = info.rpartition(INFO_NAME)
        subfolders = set()
        for path, labels in read_info(system.file(info)).custom.items():
            if os.path.isabs(path) or os.pardir in re.split(r"[/\\]", path):
                raise TFRecordError(
                    f"the filepathTemplate leads out of the folder, to {quoted(path)}. To read "
                    "those files, give their own path.",
                    path=public_name(info),
                )
            path = path if is_url(info) else path.replace("/", os.sep)
            custom[public_name(before + path + after)] = labels
            subfolders.add(os.path.dirname(path))
        # A template may put the shards in subfolders, which are otherwise left out.
        for subfolder in subfolders - {""}:
            with suppress(FileNotFoundError):
                inner = system.list_folder(before + subfolder + after)
                names.update(name for name in inner if public_name(name) in custom)
    files = _record_files(system, names)
    if not files:
        inner = sorted(path_parts(each)[-1] for each in system.subfolders(folder))
        advice = f" (it has the folders {listing(inner)}: name one, or use a ** glob)"
        raise _not_found(folder, f"The folder holds no record files{advice if inner else ''}")
    for file in files:
        file.split, file.records = custom.pop(file.name, (None, None))
    _label_shards(files, may_be_custom=False)
    if split is not None:
        files = _choose_split(files, split, public_name(folder))
    splits = {file.split for file in files if file.split}
    if split is None and len(splits) > 1 and (info or "features.json" in by_name):
        hint = Hint(" Choose one with split=.", " Choose one with --split.", "split")
        message = Message(f"the folder has the splits {listing(sorted(splits))}.", hint)
        raise SplitNeededError(message, path=public_name(folder))
    require_one_set_per_name(file.name for file in files)
    require_all_shards(file.name for file in files)
    if missing := next((name for name, labels in custom.items() if labels[0] in splits), None):
        raise MissingShardError(
            f"missing the shard '{printable(missing)}', which {INFO_NAME} lists. To read those "
            "that are present, use a glob."
        )
    return files


def _record_files(system: System, names: Iterable[str], wants_tables: bool = False) -> list[File]:
    """The files of these names, sorted, without hidden ones, caches, indexes and metadata."""
    kept = {name: path_parts(name)[-1] for name in sorted(names)}
    kept = {name: base for name, base in kept.items() if not base.startswith((".", CACHE_PREFIX))}
    if unfinished := [public_name(name) for name in kept if _UNFINISHED.fullmatch(kept[name])]:
        raise TFRecordError(
            f"found {plural(len(unfinished), 'file')} named like an unfinished download, so data "
            f"may be missing: {listing(unfinished, 3)}. Let it finish, or delete what is left of "
            "it. To read the files anyway, give their own paths, or a glob that leaves it out."
        )
    if system.is_concurrent:  # Sniffing the index of every shard would double the requests.
        for index in kept.keys() & {name + INDEX_SUFFIX for name in kept}:
            del kept[index]
    system.look_up(list(kept))
    files = {name: system.file(name) for name in kept}
    # A name is no proof: records called `_train` or `data.txt` must not go missing.
    doubtful = [files[name] for name, base in kept.items() if _METADATA.fullmatch(base)]
    threads = REQUESTS if system.is_concurrent else 1
    checks = ordered_map(lambda f: f.access != "once" and holds_records(f), doubtful, threads)
    metadata = {file for file, is_records in zip(doubtful, checks, strict=True) if not is_records}
    # CSV usually describes the data. It is the data, for `convert`, only where there is no other.
    return [file for file in files.values() if file not in metadata] or [
        files[name]
        for name, base in kept.items()
        if _TABLE.fullmatch(base)
        and (wants_tables or SHARD.fullmatch(base) or base.startswith("part-"))
    ]


def _listed_set(system: System, count: int, templates: list[str]) -> list[File]:
    """The shards of the first template that has any in the folder's listing."""
    by_stem: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    with suppress(OSError):  # A server that cannot list may say so with any status.
        names = system.glob(glob.escape(around_numbers(templates[-1])[0]) + "*-of-*")
        for shard in filter(None, map(SHARD.fullmatch, names)):
            if int(shard["count"]) == count and not _UNFINISHED.fullmatch(shard[0]):
                by_stem[os.path.basename(shard["stem"])][shard["suffix"] or ""].append(shard[0])
    for stem, suffix in map(around_numbers, templates):
        by_suffix = by_stem[os.path.basename(stem)]
        if files := _record_files(system, by_suffix.get(suffix, ()), wants_tables=True):
            return files
        # `name@8` also finds `name-00000-of-00008.gz`, if that is all there is.
        longer = (name for each in by_suffix if each.startswith(suffix) for name in by_suffix[each])
        files = _record_files(system, longer)
        if len({match["suffix"] for file in files if (match := SHARD.fullmatch(file.name))}) == 1:
            return files
    return []


def _unlisted_set(system: System, name: str, count: int, templates: list[str]) -> list[File]:
    """The shards by the names that follow from their count, for a server that cannot list."""
    error: OSError = FileNotFoundError()
    for template in templates:
        try:
            system.file(shard_name(template, 0, count))
        except (FileNotFoundError, PermissionError) as failure:
            error = failure
            continue
        names, files = [shard_name(template, index, count) for index in range(count)], []
        system.look_up(names)
        for each in names:
            with suppress(FileNotFoundError):  # The caller says which are missing.
                files.append(system.file(each))
        return files
    if isinstance(error, PermissionError):
        raise error
    first = public_name(shard_name(templates[0], 0, count))
    raise _not_found(name, f"No shard such as {first} exists")


def _not_found(name: str, problem: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, problem, public_name(name))


def _neighbour_advice(path: str) -> str:
    folder, name = os.path.split(path)
    try:
        neighbours = [] if is_url(path) else os.listdir(folder or ".")
    except OSError:
        return ""
    for shard in filter(None, map(SHARD.fullmatch, neighbours)):
        if name in (shard["stem"], shard["stem"] + (shard["suffix"] or "")):
            sharded = os.path.join(folder, f"{name}@{int(shard['count'])}")
            return f" (for its shards, use '{printable(sharded)}')"
    advice = did_you_mean(name, neighbours[:1000]).strip()
    return f" ({advice})" if advice else ""


class SplitNeededError(TFRecordError):
    """The folder has several splits, and none was chosen."""


class DatasetInfo(NamedTuple):
    """What a dataset_info.json says of the shards.

    Attributes:
        lengths: For each split, the number of records in each shard.
        custom: The split and the records of each shard that a `filepathTemplate` other than the
            default one names, by its path from the folder.
    """

    lengths: dict[str, list[int]]
    custom: dict[str, tuple[str, int]]


def read_json(file: File) -> Any:
    try:
        return json.loads(file.read())
    except (ValueError, RecursionError) as error:
        raise TFRecordError(f"this is not valid JSON: {error}.", path=file.name) from None


def read_info(file: File | None) -> DatasetInfo:
    """Other tools write a file of this name too, so one of another shape just says nothing."""
    info = DatasetInfo({}, {})
    with suppress(ValueError, AttributeError, KeyError, TypeError, OverflowError):
        dataset = read_json(file) if file else {}
        file_format = dataset.get("fileFormat", dataset.get("file_format")) or "tfrecord"
        for split in dataset["splits"]:
            lengths = list(map(int, split.get("shardLengths", split.get("shard_lengths", []))))
            info.lengths[name := split["name"]], count = lengths, f"{len(lengths):05}"
            template = split.get("filepathTemplate", split.get("filepath_template"))
            for number, records in enumerate(lengths if template not in _USUAL_TEMPLATES else ()):
                path = (
                    template.removeprefix("./")
                    .replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}")
                    .replace("{SHARD_INDEX}", f"{number:0{len(count)}}")
                    .replace("{NUM_SHARDS}", count)
                    .replace("{FILEFORMAT}", file_format)
                    .replace("{DATASET}", dataset.get("name", ""))
                    .replace("{SPLIT}", name)
                )
                info.custom[path] = name, records
    return info


def _label_shards(files: list[File], may_be_custom: bool) -> None:
    """Give each TFDS shard its split, and the count that the dataset_info.json beside it states."""
    by_folder: dict[str, DatasetInfo] = {}
    for file in files:
        shard = _TFDS_SHARD.fullmatch(file.base_name)
        if file.split or not (shard or may_be_custom):
            continue
        if (folder := os.path.dirname(file.name)) not in by_folder:
            by_folder[folder] = read_info(file.beside(INFO_NAME))
        if listed := by_folder[folder].custom.get(file.base_name):
            file.split, file.records = listed
        elif shard:
            file.split, lengths = shard["split"], by_folder[folder].lengths.get(shard["split"], [])
            if int(shard["index"]) < len(lengths) == int(shard["count"]):
                file.records = lengths[int(shard["index"])]


def _choose_split(files: list[File], split: str, folder: str | None = None) -> list[File]:
    splits = sorted({file.split for file in files if file.split})
    if split in splits:
        return [file for file in files if file.split == split]
    if split == "all" and splits:
        # As in TFDS, the splits follow each other in the order of dataset_info.json.
        order = dict.fromkeys([*read_info(files[0].beside(INFO_NAME)).lengths, *splits])
        return [file for name in order for file in files if file.split == name]
    known = f"Only {listing(splits)} can be read" if splits else "None is named like a TFDS shard"
    message = f"no file here has the split {quoted(split)}. {known}.{did_you_mean(split, splits)}"
    raise TFRecordError(message, path=folder)


class SplitTerm(NamedTuple):
    """`name` is None for any files. `unit` is "%", "shard", or "" for records."""

    text: str
    name: str | None
    bounds: tuple[float | None, float | None] | None = None
    unit: str = ""


def parse_split(split: str) -> list[SplitTerm]:
    if not isinstance(split, str):
        raise TypeError(f'split is one string, such as "train[:90%]", not {split!r}')
    return [_parse_term(text.strip(), split) for text in split.split("+")]


def _parse_term(text: str, split: str) -> SplitTerm:
    if "[" not in text and "]" not in text:
        return SplitTerm(text, text)
    if term := _SLICE.fullmatch(text):
        name, start, start_unit, colon, stop, stop_unit = term.groups()
        first, last = (None if end is None else float(end) for end in (start, stop))
        # As in TFDS, a unit on one end holds for both: `[10:80%]` starts at 10%.
        unit = start_unit or stop_unit or ""
        is_valid = stop_unit in (None, unit) and (unit == "%" or "." not in f"{start}{stop}")
        if is_valid and colon:
            return SplitTerm(text, name or None, (first, last), unit)
        if is_valid and unit == "shard" and first is not None:
            return SplitTerm(text, name or None, (first, first + 1), unit)
    raise TFRecordError(
        f"cannot read the split {quoted(split)}. Write it like 'train', 'train[:90%]', "
        "'train[100:200]', 'train[:4shard]' or 'train+test', with one unit in a slice."
    )


def _take_slice(files: list[File], term: SplitTerm, count: CountFiles) -> list[File]:
    """The files that hold records of the term's slice, each with its `part`."""
    if term.bounds is None:
        return files
    start, stop = (int(bound or 0) for bound in term.bounds)
    if term.unit == "shard":
        return files[start : stop or None]  # `[-1shard]` stops at 0, and means the last shard.
    if pipe := next((file for file in files if file.access == "once"), None):
        raise ValueError(f"{pipe.name} can be read only once, and a slice has to count it first")
    # A slice such as `[:100]` need count only the first files.
    enough = max(start, stop) if not term.unit and start >= 0 < stop else math.inf
    counts = _counts(files, enough, count)
    wanted, chosen = _positions(term, sum(counts)), []
    for file, records, position in zip(files, counts, accumulate(counts, initial=0), strict=False):
        low, high = max(wanted.start - position, 0), min(wanted.stop - position, records)
        if low < high:
            file.part = RecordSlice(low, high - low, high == records)
            chosen.append(file)
    return chosen


def _counts(files: list[File], enough: float, count: CountFiles) -> list[int]:
    counts, total = [], 0
    # Remote files are looked at all at once, so the first, which is often enough, goes alone.
    with peeking(files):
        for some in [files] if enough == math.inf else [files[:1], files[1:]]:
            with closing(count(some)) as found:
                for records in found:
                    counts.append(records)
                    if (total := total + records) >= enough:
                        return counts
    return counts


def record_ranges(split: str, total: int) -> list[range]:
    """The numbers, among `total` records, that each term of a split such as "[:90%]" chooses."""
    return [_positions(term, total) for term in parse_split(split)]


def _positions(term: SplitTerm, total: int) -> range:
    """The numbers in the slice, rounded as TFDS does."""
    is_percent, positions = term.unit == "%", []
    for bound, default in zip(term.bounds or (None, None), (0, total), strict=True):
        if bound is not None and abs(bound) > (100 if is_percent else total):
            limit = f"there are only {plural(total, 'record')}"
            limit = "a percentage is at most 100" if is_percent else limit
            raise TFRecordError(f"the split {quoted(term.text)} is out of range: {limit}.")
        position = default if bound is None else round(bound * total / 100 if is_percent else bound)
        positions.append(position + total if position < 0 else position)
    return range(*positions)

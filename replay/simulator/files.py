"""Tells what kind of traffic files hold, and reads them as one trace."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...decoder.lines import LogError, read_lines
from ...decoder.log import parse_log
from .formats import FORMATS, Options, no_prefixes, read_trace
from .json_values import json_values
from .recording import OnlyScores, read_recording
from .trace import Trace

SUFFIXES = {".json", ".jsonl", ".ndjson"}  # of the files in a folder that are read
_LFS_POINTER = b"version https://git-lfs"
_CSV = re.compile(rb'[\w .:+"-]+[,;\t]')

_Lines = Iterator[tuple[str, bytes]]


def files_in(paths: Sequence[Path]) -> list[Path]:
    """Replace each folder by its files of JSON, compressed or not, in order of name."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
        elif found := [file for file in sorted(path.iterdir()) if _is_json(file)]:
            files += found
        else:
            raise LogError(f"{path}: the folder has no .json or .jsonl files")
    return files


def read_files(
    files: Sequence[Path], options: Options, on_read: Callable[[int], object] = int
) -> Trace:
    """Return a `Recording` if they are event logs."""
    try:
        return _read(files, options, on_read, takes_scores=False)
    except OnlyScores:
        if not all(file.is_file() for file in files):
            raise
    return _read(files, options, on_read, takes_scores=True)


def _read(
    files: Sequence[Path], options: Options, on_read: Callable[[int], object], *, takes_scores: bool
) -> Trace:
    name = _name(files[0]) + (f" and {len(files) - 1} more" if files[1:] else "")
    opened = (each for file in files for each in _opened(file, on_read))
    if not (first := next(opened, None)):
        raise LogError(f"{name}: it has no requests")

    def each_file() -> Iterator[tuple[str, _Lines]]:
        for file, is_log, lines in itertools.chain([first], opened):
            if is_log != first[1]:
                raise LogError(f"{file}: recordings and traces cannot be simulated together")
            yield file, lines

    if not first[1]:
        return read_trace(name, (v for file in each_file() for v in json_values(*file)), options)
    if options.time_unit or options.block_size:
        raise LogError(f"{name}: a recording takes neither --time-unit nor --block-size")
    records = (record for _, lines in each_file() for record in parse_log(lines))
    return read_recording(name, records, options, takes_scores=takes_scores)


def _opened(file: Path, on_read: Callable[[int], object]) -> Iterator[tuple[str, bool, _Lines]]:
    """Yield the file's name, whether it is an event log, and its lines, unless it is empty."""
    lines = read_lines(file, on_read)
    for place, line in itertools.islice(lines, 1):
        if line.startswith(_LFS_POINTER):
            raise LogError(f"{_name(file)}: it only points to the trace; run `git lfs pull`")
        if _CSV.match(line):
            raise no_prefixes(place, "it is a CSV, and Azure's and others have only lengths")
        if not line.startswith((b"{", b"[")):
            raise LogError(f"{place}: it is not a JSON object or array. These work: {FORMATS}")
        is_log = b'"kind"' in line and b'"hash_ids"' not in line
        yield _name(file), is_log, itertools.chain([(place, line)], lines)


def _name(file: Path) -> str:
    return "stdin" if str(file) == "-" else str(file)


def _is_json(file: Path) -> bool:
    suffixes = {suffix.lower() for suffix in file.suffixes}
    return file.is_file() and not file.name.startswith(".") and bool(suffixes & SUFFIXES)

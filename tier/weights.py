"""Fingerprints a model's or an adapter's files, which block hashes do not cover."""

import contextlib
import fcntl
import functools
import glob
import hashlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors", ".npz", ".json", ".py")
SETTLED_NS = 2 * 10**9  # a younger file could change again without getting another time
DIGEST_CHARS = 64
READERS = 8


class FilesChanged(OSError):
    """The files may not be those that the engine has read."""


class _File(NamedTuple):
    """One version of a file. Any write changes `changed_ns`, and no program can set that back."""

    path: Path
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def at(cls, path: Path) -> "_File":
        found = path.stat()
        return cls(
            path.resolve(), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        )


def fingerprint(
    source: Path, cache_dir: Path, pattern: str = "**", *, if_settled: bool = False
) -> str:
    """Return a hash of a file, or of a folder's weights, settings and code. May raise OSError.

    Each file's digest is cached in the folder `cache_dir`, if that can be written. That of a file
    which was only just written cannot be, so it is read each time, or with `if_settled` refused.
    """
    files = tuple((name, _File.at(source / name)) for name in _names_in(source, pattern))
    settled = time.time_ns() - SETTLED_NS
    if all(file.changed_ns < settled for _, file in files):
        return _remembered(files, cache_dir)
    if if_settled:
        raise FilesChanged(f"{source} has only just changed")
    return _digest_of_all(files, None)


def refuse_if_changed(source: Path, since_ns: int) -> None:
    """Raise if a file, the folder or a link has changed since then, or a folder above was swapped.

    A new owner looks like `cp -p` over a file, and a new file like the removal of one.
    """
    own = [source.absolute() / name for name in ("", *_names_in(source))]
    for path in own:
        if path.stat().st_ctime_ns > since_ns:
            raise FilesChanged(f"{path.resolve()} has changed since the engine began to start")
    for path in dict.fromkeys(step for each in own for step in _path_steps(each)):
        if _may_be_swapped(path, since_ns):
            raise FilesChanged(f"{path} has changed since the engine began to start")


def _path_steps(path: Path) -> Iterator[Path]:
    for step in (path, *path.parents):
        yield step
        if step.is_symlink():
            yield from _path_steps(step.parent / step.readlink())


def _may_be_swapped(path: Path, since_ns: int) -> bool:
    """Return whether it may have been replaced. A move sets only ctime; a new entry, mtime too."""
    found = path.lstat()
    is_moved = found.st_ctime_ns != found.st_mtime_ns and path.parent.stat().st_mtime_ns > since_ns
    return found.st_ctime_ns > since_ns and (is_moved or path.is_symlink())


def _names_in(source: Path, pattern: str = "**") -> list[str]:
    """Return the files to hash. No engine loads from hidden folders or a trainer's checkpoints."""
    if not source.is_dir():
        return [""]
    names = glob.glob(pattern, root_dir=source, recursive=True)  # noqa: PTH207 (it follows links)
    names = [n for n in names if n.endswith(SUFFIXES) and (source / n).is_file()]
    return sorted(n for n in names if not (n.startswith("checkpoint-") and "/" in n))


def _digest_of_all(files: tuple[tuple[str, _File], ...], cache_dir: Path | None) -> str:
    with ThreadPoolExecutor(READERS) as readers:
        digests = list(
            readers.map(lambda each: (each[0], _cached_digest(each[1], cache_dir)), files)
        )
    return hashlib.sha256(ascii(digests).encode()).hexdigest()


_remembered = functools.lru_cache(maxsize=4096)(_digest_of_all)


def _cached_digest(file: _File, cache_dir: Path | None) -> str:
    """Return the file's digest. A lock lets one worker read the file while the others wait."""
    if cache_dir:
        with contextlib.suppress(OSError):
            cache_dir.mkdir(parents=True, exist_ok=True)
            with (cache_dir / hashlib.sha256(ascii(file).encode()).hexdigest()).open(
                "a+b"
            ) as entry:
                fcntl.flock(entry, fcntl.LOCK_EX)
                digest = os.pread(entry.fileno(), DIGEST_CHARS + 1, 0).decode("latin-1")
                if len(digest) != DIGEST_CHARS:
                    digest = _read(file)
                    entry.truncate(0)
                    entry.write(digest.encode())
                return digest
    return _read(file)


def _read(file: _File) -> str:
    with file.path.open("rb") as opened:
        digest = hashlib.file_digest(opened, blake3).hexdigest()  # type: ignore[type-var]
    if _File.at(file.path) != file:
        raise FilesChanged(f"{file.path} changed while it was being read")
    return digest

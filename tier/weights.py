"""A fingerprint of a model's or an adapter's files. Block hashes do not cover them."""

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


class Changed(OSError):
    """The files may not be those that the engine has read."""


class _File(NamedTuple):
    """Any write gives a file another `changed_ns`, and no program can set that back."""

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


def fingerprint(source: Path, notes: Path, pattern: str = "**", *, if_settled: bool = False) -> str:
    """Of every byte of a file, or of a folder's weights, settings and code. May raise `OSError`.

    Each file's digest is remembered in the folder `notes`, if that can be written. That of a file
    which was only just written cannot be, so it is read each time, or with `if_settled` refused.
    """
    files = tuple((name, _File.at(source / name)) for name in _names_in(source, pattern))
    settled = time.time_ns() - SETTLED_NS
    if all(file.changed_ns < settled for _, file in files):
        return _remembered(files, notes)
    if if_settled:
        raise Changed(f"{source} has only just changed")
    return _digest_of_all(files, None)


def refuse_if_changed(source: Path, since_ns: int) -> None:
    """Any change counts, in a file, the folder or a link, and so does a swap of a folder above.

    A new owner looks like `cp -p` over a file, and a new file like the removal of one.
    """
    own = [source.absolute() / name for name in ("", *_names_in(source))]
    for path in own:
        if path.stat().st_ctime_ns > since_ns:
            raise Changed(f"{path.resolve()} has changed since the engine began to start")
    for path in dict.fromkeys(step for each in own for step in _way_to(each)):
        if _may_be_swapped(path, since_ns):
            raise Changed(f"{path} has changed since the engine began to start")


def _way_to(path: Path) -> Iterator[Path]:
    for step in (path, *path.parents):
        yield step
        if step.is_symlink():
            yield from _way_to(step.parent / step.readlink())


def _may_be_swapped(path: Path, since_ns: int) -> bool:
    """A move sets a folder's time of change alone, where a new entry in it sets both its times."""
    found = path.lstat()
    is_moved = found.st_ctime_ns != found.st_mtime_ns and path.parent.stat().st_mtime_ns > since_ns
    return found.st_ctime_ns > since_ns and (is_moved or path.is_symlink())


def _names_in(source: Path, pattern: str = "**") -> list[str]:
    """Hidden folders and a trainer's checkpoints are left out, as no engine loads from them."""
    if not source.is_dir():
        return [""]
    names = glob.glob(pattern, root_dir=source, recursive=True)  # noqa: PTH207 (it follows links)
    names = [n for n in names if n.endswith(SUFFIXES) and (source / n).is_file()]
    return sorted(n for n in names if not (n.startswith("checkpoint-") and "/" in n))


def _digest_of_all(files: tuple[tuple[str, _File], ...], notes: Path | None) -> str:
    with ThreadPoolExecutor(READERS) as readers:
        digests = list(readers.map(lambda each: (each[0], _noted(each[1], notes)), files))
    return hashlib.sha256(ascii(digests).encode()).hexdigest()


_remembered = functools.lru_cache(maxsize=4096)(_digest_of_all)


def _noted(file: _File, notes: Path | None) -> str:
    """The lock lets one of a node's workers read the file, while the others wait for its note."""
    if notes:
        with contextlib.suppress(OSError):
            notes.mkdir(parents=True, exist_ok=True)
            with (notes / hashlib.sha256(ascii(file).encode()).hexdigest()).open("a+b") as note:
                fcntl.flock(note, fcntl.LOCK_EX)
                digest = os.pread(note.fileno(), DIGEST_CHARS + 1, 0).decode("latin-1")
                if len(digest) != DIGEST_CHARS:
                    digest = _read(file)
                    note.truncate(0)
                    note.write(digest.encode())
                return digest
    return _read(file)


def _read(file: _File) -> str:
    with file.path.open("rb") as opened:
        digest = hashlib.file_digest(opened, blake3).hexdigest()  # type: ignore[type-var]
    if _File.at(file.path) != file:
        raise Changed(f"{file.path} changed while it was being read")
    return digest

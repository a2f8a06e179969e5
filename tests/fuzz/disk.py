"""The files that a tier finds in its folder when it starts."""

import contextlib
import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import msgspec

from kvfold.tier.catalog import NamespaceCache
from kvfold.tier.disk import format, keeper, level
from kvfold.tier.disk.folder import SUBFOLDER, Folder, Name
from kvfold.tier.layout import Layout, Namespace
from tests.fuzz.node import GROUPS, PROMPTS, SPACE, Inline, Node, hashes, kv
from tests.fuzz.tier import BETWEEN
from tests.tier.rig import FULL, WINDOW

# Each file is a byte that says what befalls it, two that say where, and its header.
WHOLE, FLIPPED, CUT, LENGTHENED, MISNAMED, AS_IT_IS, UNFINISHED, A_RESET = range(8)
MAX_FILES, MAX_PARTS, MAX_PART_BYTES = 16, 16, 1 << 14
DISK_BYTES = 1 << 20


def _entry(prompt, start=0, stop=None, groups=GROUPS, how=WHOLE, at=0, space=SPACE):
    named = [None, *hashes(prompt)]
    chunks = range(prompt.chunks)[start:stop]
    records = [format.Record(named[j + 1], prompt.content(j), groups) for j in chunks]
    header = format.blank_header(space, named[start], records)
    return bytes([how]) + at.to_bytes(2) + msgspec.msgpack.encode(header)


def folder_seeds():
    one, other = PROMPTS
    space = Namespace("other", Layout("weights", (FULL, WINDOW), ((8, 8),)), 32, 2, True)
    folders = [
        [_entry(one), _entry(other)],
        [_entry(one, 1), _entry(one, 0, 1), _entry(other, space=space)],
        [_entry(one, groups=(1,)), _entry(one, 2, groups=(0,)), _entry(one, 1, 2)],
        [b"\5\0\0" + _contents(_entry(other)[3:])[1][:300]],
    ]
    for how in range(FLIPPED, A_RESET + 1):
        for at in (9, 13, 100, 3 * format.BLOCK + 1):
            folders.append([_entry(one, 0, 1), _entry(one, 1, 2, how=how, at=at), _entry(one, 2)])
    return list(map(BETWEEN.join, folders))


def folder(data):
    """Return the hits. Each file is taken or deleted, and none gives a chunk the wrong bytes."""
    with TemporaryDirectory() as parent, contextlib.ExitStack() as stack:
        (own := Path(parent, SUBFOLDER)).mkdir()
        for number, entry in enumerate(filter(None, data.split(BETWEEN, MAX_FILES))):
            name, contents = _file(number, entry)
            (own / str(name)).write_bytes(contents)
        done, opened = [], Folder(Path(parent))
        stack.callback(os.close, opened._folder)
        for module in (level, keeper):
            stack.enter_context(mock.patch.object(module, "Threads", partial(Inline, done)))
        stack.enter_context(mock.patch.object(level, "PROBE_BYTES", MAX_PART_BYTES))
        node = Node(partial(level.DiskLevel, opened, DISK_BYTES, 1 << 40))
        stack.callback(os.close, node.disk.descriptor)
        node.wait()
        hits = [node.fetch(prompt) for prompt in PROMPTS]
        assert all(map(node.serves_only_what_was_stored, PROMPTS))
        node.store(PROMPTS[0])
        assert node.has_lost_no_space()
        status = node.disk.status()
        assert (status.unread_files, status.files) == (0, len(list(own.iterdir())))
        assert not any(future.exception() for future in done)
        node.disk._keeper._evict(1 << 40)
        assert not node.disk.status().chunks
    return hits


def _file(number, entry):
    how, at, body = entry[0] % 8, int.from_bytes(entry[1:3]), entry[3:]
    digest, contents = _contents(body)
    at %= len(contents)
    damaged = {
        FLIPPED: contents[:at] + bytes([contents[at] ^ 1 << entry[0] // 32]) + contents[at + 1 :],
        CUT: contents[:at],
        LENGTHENED: contents + bytes(at),
        AS_IT_IS: body,
    }
    kind = {UNFINISHED: "tmp", A_RESET: "reset"}.get(how, "kv")
    name = Name(number, digest[::-1] if how == MISNAMED else digest, kind)
    return name, damaged.get(how, contents)


def _contents(body):
    """Return a namespace's digest, and a file whose checksums are right, as far as that can be."""
    with contextlib.suppress(msgspec.DecodeError, ValueError, IndexError, RecursionError):
        header = msgspec.msgpack.decode(body, type=format.Header)
        cache = NamespaceCache(header.namespace())
        named = [
            (each.hash, part) for each in header.chunks for part in cache.parts_of(each.groups)
        ]
        if len(named) <= MAX_PARTS and max(cache.sizes) <= MAX_PART_BYTES:
            parts = [kv(hash, part, cache.sizes[part]) for hash, part in named]
            checksums = b"".join(format.checksum([part]) for part in parts)
            head = format.encode(msgspec.structs.replace(header, checksums=checksums))
            return cache.namespace.digest, b"".join(map(_padded, [head, *parts]))
    preamble = format.MAGIC, format.VERSION, len(body), format.checksum([body])
    return SPACE.digest, _padded(format.PREAMBLE.pack(*preamble) + body)


def _padded(data):
    return data.ljust(format.padded(len(data)), b"\0")

"""The cache tier beside LMCache's server: one client each, one request at a time.

What differs: LMCache listens only on TCP, its server hashes the tokens, and it runs with glibc told
to keep freed memory, which speeds it up. Our hashes are the engine's, so only one row counts them,
and our server encodes its events. "Block by block" is how the connector works: the same requests,
with each block a chunk of its own.
"""

import contextlib
import hashlib
import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from kvfold.tier.catalog import TOKEN_BYTES
from kvfold.tier.client import ChunkBlocks, Client
from kvfold.tier.layout import Group, Layout, Namespace
from kvfold.tier.pages import HostPages, Region
from kvfold.tier.protocol import Content
from tests.ports import free_ports
from tests.servers import KVFOLD, run_kvfold
from tests.tier.rig import SECRET, key_of

from .measure import PEERS, Row, WrongAnswer, interleaved, running
from .tier_engine import BLOCK, CHUNK, Engine, Memory, Shape

MANY, LARGE, SINGLE = Shape(8, 1, chunks=32), Shape(32, 8, chunks=4), Shape(8, 1, chunks=1)
LARGE_BYTES = 32 << 20  # of one of its chunks
POOL_GIB = 1  # so that neither side evicts
LMCACHE_PYTHON = [
    "env",
    *["DO_NOT_TRACK=1", "LMCACHE_TRACK_USAGE=false", "OTEL_SDK_DISABLED=true"],
    *["LMCACHE_LOG_LEVEL=WARNING", "OMP_NUM_THREADS=1"],
    *["MALLOC_ARENA_MAX=1", "MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=8000000000"],
    str(PEERS / "lmcache/bin/python"),
]
Pair = tuple[float, float]
Prompt = tuple[list[bytes], list[bytes]]  # each chunk's hash, and each chunk's tokens


class Kvfold(Engine[Prompt]):
    def __init__(self, memory: Memory, shape: Shape, address: str, chunk: int = CHUNK) -> None:
        super().__init__(memory, shape)
        page, view = shape.page_bytes, memoryview(memory.kv)
        regions = [Region(view, i * shape.blocks * page, page, page) for i in range(shape.layers)]
        layout = Layout("noise", (Group("full_attention", BLOCK),), ((shape.layers * page,),))
        pages = HostPages([regions], shape.blocks)
        self._chunk, space = chunk, Namespace("m", layout, chunk)
        self.client = Client(address, "bench", space, pages, key=key_of(address))

    def key(self, tokens: bytes) -> Prompt:
        step, last = self._chunk * TOKEN_BYTES, b""
        chunks = [tokens[at : at + step] for at in range(0, len(tokens), step)]
        return [last := hashlib.sha256(last + chunk).digest() for chunk in chunks], chunks

    def store(self, key: Prompt, blocks: list[int]) -> bool:
        return self.client.store(None, self._pieces(key, blocks), list(map(Content, key[1])))

    def retrieve(self, key: Prompt, blocks: list[int]) -> bool:
        return self.client.retrieve(self._pieces(key, blocks))

    def look_up(self, key: Prompt) -> int:
        return self.client.look_up(key[0]).hit * self._chunk

    def clear(self) -> None:
        self.client.clear()

    def _pieces(self, key: Prompt, blocks: list[int]) -> list[ChunkBlocks]:
        n = self._chunk // BLOCK
        return [
            ChunkBlocks(each, {0: blocks[j * n : (j + 1) * n]}) for j, each in enumerate(key[0])
        ]


@contextlib.contextmanager
def _kvfold(memory: Memory, transport: str) -> Iterator[Callable[..., Kvfold]]:
    """A server, and a maker of its engines."""
    events, tcp = (f"tcp://127.0.0.1:{port}" for port in free_ports(2))
    with TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        address = f"ipc://{folder}/tier" if transport == "shm" else tcp
        Path(folder, "key").write_bytes(SECRET)
        where = ["--listen", address, *(["--key-file", f"{folder}/key"] if address == tcp else [])]
        flags = ["--size", f"{POOL_GIB}GiB", *where, "--events", events]

        def is_up() -> bool:
            return run_kvfold("tier", "status", *where).returncode == 0

        def engine(shape: Shape, chunk: int = CHUNK) -> Kvfold:
            made = Kvfold(memory, shape, address, chunk)
            if stack.enter_context(contextlib.closing(made.client)).transport != transport:
                raise WrongAnswer(f"{made} has the transport {made.client.transport}")
            return made

        stack.enter_context(running([*KVFOLD, "tier", *flags], is_up))
        yield engine


@contextlib.contextmanager
def _lmcache() -> Iterator[Callable[[str, Shape], Pair]]:
    """Its server and `tier_lmcache`, which takes the measure of that name when asked."""
    (port,), segment = free_ports(1), f"kvfold-bench-{os.getpid()}"
    flags = f"--host 127.0.0.1 --port {port} --disable-observability --eviction-policy LRU"
    flags += f" --l1-size-gb {POOL_GIB} --supported-transfer-mode engine_driven"
    flags += f" --no-l1-use-lazy --shm-name {segment}"  # without these it goes inline

    def is_up() -> bool:
        with socket.create_connection(("127.0.0.1", port)):
            return True

    def remove_segment() -> None:
        for path in Path("/dev/shm").glob(f"*{segment}"):
            path.unlink(missing_ok=True)

    def measure(name: str, shape: Shape) -> Pair:
        assert engine.stdin
        assert engine.stdout
        print(json.dumps([name, shape]), file=engine.stdin, flush=True)
        match json.loads(engine.stdout.readline() or "null"):
            case [first, second]:
                return first, second
            case str(complaint):
                raise WrongAnswer(complaint)
        log.seek(0)
        raise RuntimeError(f"LMCache's client has ended:\n{log.read()[-4000:].decode()}")

    with contextlib.ExitStack() as stack, TemporaryFile() as log:
        stack.callback(remove_segment)
        server = [*LMCACHE_PYTHON, "-m", "lmcache.v1.multiprocess.server", *flags.split()]
        stack.enter_context(running(server, is_up))
        client = [*LMCACHE_PYTHON, "-m", "benchmarks.tier_lmcache", f"tcp://127.0.0.1:{port}"]
        pipe = subprocess.PIPE
        engine = subprocess.Popen(client, stdin=pipe, stdout=pipe, stderr=log, text=True)
        stack.enter_context(engine)
        stack.callback(engine.kill)
        yield measure


def _warm(rounds: int, runs: Mapping[str, Callable[[], Pair]]) -> list[dict[str, list[float]]]:
    """Both figures of the runs, without a first round: in that, LMCache faults its pool in."""
    got = interleaved(1 + rounds, runs)
    return [{name: [pair[i] for pair in got[name][1:]] for name in got} for i in (0, 1)]


def rows(rounds: int) -> Iterator[Row]:
    memory, rate = Memory(), partial(Row, more_is_better=True)
    with _kvfold(memory, "shm") as kvfold, _kvfold(memory, "inline") as far, _lmcache() as lmcache:
        for shape in (MANY, LARGE, SINGLE):
            runs: dict[str, Callable[[], Pair]] = {
                "ours": kvfold(shape).copies,
                "theirs": partial(lmcache, "copies", shape),
                "by blocks": kvfold(shape, BLOCK).copies,
            }
            if shape is LARGE:
                runs["memcpy"] = lambda: (memory.memcpy(LARGE_BYTES), memory.memcpy(LARGE_BYTES))
            for verb, got in zip(("stored", "retrieved"), _warm(rounds, runs), strict=True):
                what, must = f"GB/s {verb}, {shape}", None if shape is LARGE else 2
                if shape is LARGE:
                    yield rate(f"memcpy: {what}", got["ours"], got["memcpy"], must=0.7)
                yield rate(f"LMCache: {what}", got["ours"], got["theirs"], must=must)
                by_blocks = f"LMCache: {what}, ours block by block"
                yield rate(by_blocks, got["by blocks"], got["theirs"], must=2)
        runs = {
            "ours": kvfold(MANY).lookups,
            "theirs": partial(lmcache, "lookups", MANY),
            "by blocks": kvfold(MANY, BLOCK).lookups,
            "tcp": far(MANY).lookups,
        }
        asked, hashed = _warm(rounds, runs)
        inline = _warm(rounds, {"ours": far(MANY).copies})
    label = f"LMCache: us a lookup of {MANY.chunks} chunks"
    yield Row(label, asked["ours"], asked["theirs"], must=0.2)
    yield Row(f"{label}, with our hashing", hashed["ours"], hashed["theirs"])
    yield Row(f"{label}, ours over TCP too", asked["tcp"], asked["theirs"])
    yield Row(f"{label}, ours block by block", asked["by blocks"], asked["theirs"], must=0.2)
    for verb, got in zip(("stored", "retrieved"), inline, strict=True):
        yield rate(f"inline, over TCP: GB/s {verb}, {MANY}", got["ours"])

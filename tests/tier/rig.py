"""Real tier servers, and a stand-in for an engine whose KV bytes follow from its hashes."""

import contextlib
import hashlib
import random
import subprocess
from array import array

import msgspec

from kvfold.tier import protocol
from kvfold.tier.access import SharedKey
from kvfold.tier.allocator import ALIGNMENT
from kvfold.tier.client import ChunkBlocks, Client
from kvfold.tier.connection import Connection
from kvfold.tier.layout import Group, Layout, Namespace
from kvfold.tier.pages import HostPages, Region
from kvfold.tier.protocol import Content
from tests.ports import free_ports
from tests.servers import KVFOLD, wait_until

CHUNK = 32
FULL, MAMBA = Group("full_attention", 16), Group("mamba", 32)
WINDOW = Group("sliding_window", 16, window=64)
HYBRID = (MAMBA, FULL, WINDOW)
PAGE = ALIGNMENT // 2  # so that each group's part of a chunk takes one grain
LAYERS = 2
SECRET = b"the-shared-key-of-the-tests'-tiers"


def key_of(address):
    return SharedKey(SECRET) if address.startswith("tcp://") else None


def namespace(groups=HYBRID, ranks=2, model="m", identity="weights", chunk=CHUNK, **options):
    layout = Layout(identity, tuple(groups), ((PAGE,) * len(groups),), options.pop("lookahead", 0))
    return Namespace(model, layout, chunk, ranks, **options)


class Text:
    """A prompt, hashed as an engine would. It is a `planner.Sequenced`."""

    def __init__(self, tokens, lora=None, salt=None, chunk=CHUNK, lookahead=0):
        self.tokens, self.num_tokens, self.lora, self.salt = list(tokens), len(tokens), lora, salt
        self.chunk, self.lookahead = chunk, lookahead
        self.chunks = max(0, self.num_tokens - lookahead) // chunk

    def hashes(self, start=0, stop=None):
        stop = self.chunks if stop is None else min(stop, self.chunks)
        ends = ((j + 1) * self.chunk + self.lookahead for j in range(start, stop))
        prefixes = (repr((self.lora, self.salt, self.tokens[:end])) for end in ends)
        return [hashlib.sha256(prefix.encode()).digest() for prefix in prefixes]

    def content(self, j):
        tokens = array("I", self.tokens[j * self.chunk : (j + 1) * self.chunk + self.lookahead])
        keys = tuple(filter(None, (self.lora, j == 0 and self.salt)))
        return Content(tokens.tobytes(), self.lora, keys or None)


def text(seed, chunks=4, **options):
    """So many whole chunks, and a token more."""
    length = chunks * options.get("chunk", CHUNK) + 1
    return Text(range(1000 * seed, 1000 * seed + length), **options)


class Memory:
    """One rank's pages. Groups overlay each other, as in vLLM, and block 0 is never used."""

    def __init__(self, groups, blocks=256):
        self.blocks = blocks
        self.layers = [bytearray(blocks * PAGE // LAYERS) for _ in range(LAYERS)]
        regions = [Region(memoryview(m), 0, PAGE // LAYERS, PAGE // LAYERS) for m in self.layers]
        self.pages = HostPages([regions] * groups, blocks)

    def __getitem__(self, block):
        size = PAGE // LAYERS
        return b"".join(layer[block * size : (block + 1) * size] for layer in self.layers)

    def __setitem__(self, block, page):
        size = PAGE // LAYERS
        for i, layer in enumerate(self.layers):
            layer[block * size : (block + 1) * size] = page[i * size : (i + 1) * size]


def kv(*what):
    return random.Random(repr(what)).randbytes(PAGE)


class Rank:
    """One worker. `pages` may wrap its memory's, to be slow or to fail."""

    def __init__(self, address, space, rank=0, pages=lambda own: own, **options):
        self.space, self.rank, self.memory = space, rank, Memory(len(space.pages))
        options.setdefault("key", key_of(address))
        self.client = Client(address, "engine", space, pages(self.memory.pages), rank, **options)

    def chunks(self, prompt, start=0, stop=None, groups=None):
        """Each gets blocks of its own, in no order."""
        free = random.sample(range(1, self.memory.blocks), self.memory.blocks - 1)
        sizes = [(g, n) for g, n in enumerate(self.space.pages) if groups is None or g in groups]
        return [
            ChunkBlocks(each, {group: [free.pop() for _ in range(count)] for group, count in sizes})
            for each in prompt.hashes(start, stop)
        ]

    def _pages_of(self, chunks):
        copy = self.space.copy_of(self.rank)
        for chunk in chunks:
            for group, blocks in chunk.blocks.items():
                for place, block in enumerate(blocks):
                    yield block, kv(self.space.digest, chunk.hash, group, copy, place)

    def store(self, prompt, start=0, stop=None, groups=None):
        chunks = self.chunks(prompt, start, stop, groups)
        for block, page in self._pages_of(chunks):
            self.memory[block] = page
        parent = prompt.hashes(start - 1, start)[0] if start else None
        contents = [prompt.content(start + j) for j in range(len(chunks))]
        return self.client.store(parent, chunks, contents)

    def load(self, prompt, start=0, stop=None, groups=None):
        """Whether it worked. If it did, the bytes must be right."""
        chunks = self.chunks(prompt, start, stop, groups)
        for block, _ in self._pages_of(chunks):
            self.memory[block] = bytes(PAGE)
        if not self.client.retrieve(chunks):
            return False
        assert all(self.memory[block] == page for block, page in self._pages_of(chunks))
        return True


class Engine:
    def __init__(self, address, space, **options):
        self.ranks = [Rank(address, space, rank, **options) for rank in range(space.world_size)]
        self.clients = [rank.client for rank in self.ranks]

    def store(self, *arguments, **options):
        return all([rank.store(*arguments, **options) for rank in self.ranks])  # noqa: C419

    def load(self, *arguments, **options):
        return all(rank.load(*arguments, **options) for rank in self.ranks)

    def hit(self, prompt):
        return self.clients[0].look_up(prompt.hashes()).hit

    def is_connected(self):
        return all(client.transport for client in self.clients)

    def close(self):
        for client in self.clients:
            client.close()


class Tier:
    """`kvfold tier`, which can be started again at the same addresses."""

    logs_when_up = "events on"

    def __init__(self, folder, transport="shm", size=4 << 20, flags=()):
        events, replay, listen = (f"tcp://127.0.0.1:{port}" for port in free_ports(3))
        self.address = f"ipc://{folder}/tier" if transport == "shm" else listen
        self.events, self.replay, self.transport = events, replay, transport
        self.log = folder / "tier.log"
        self.command = [*KVFOLD, "tier", "--size", str(size), "--listen", self.address, *flags]
        self.command += ["--events", events, "--replay", replay]
        self.key, self.options = key_of(self.address), {"tier": self.address}  # the connector's
        if self.key:
            (folder / "key").write_bytes(SECRET + b"\n")
            self.options["key_file"] = str(folder / "key")
            self.command += ["--key-file", self.options["key_file"]]

    def start(self):
        with self.log.open("w") as stderr:
            self.process = subprocess.Popen(self.command, stderr=stderr)
        wait_until(lambda: self.logs_when_up in self.log.read_text() or self.process.poll(), 60)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def status(self):
        with contextlib.closing(Connection(self.address, 15, self.key)) as connection:
            return connection.ask(protocol.GetStatus(), protocol.Status)

    def clients(self):
        return [client for each in self.status().namespaces for client in each.clients]


@contextlib.contextmanager
def running_tier(folder, *arguments, **options):
    tier = Tier(folder, *arguments, **options)
    try:
        yield tier.start()
    finally:
        tier.kill()


def registration(space, rank=0, **changes):
    layout = msgspec.msgpack.encode(space.layout)
    message = protocol.Register(
        "engine", space.model, space.world_size, layout, space.block_size, space.mla, rank
    )
    return msgspec.structs.replace(message, **changes)

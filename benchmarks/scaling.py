"""The CPU time of ten times the usual input, against that of the usual."""

import asyncio
import gc
import json
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from starlette.requests import Request

from kvfold.config import load_settings
from kvfold.decoder import decode_batch
from kvfold.decoder.log import read_log
from kvfold.decoder.records import BatchRecord, PodRecord
from kvfold.indexer import PrefixIndex
from kvfold.indexer.core import snapshot
from kvfold.indexer.events.sequencer import Sequencer
from kvfold.replay.log.player import Player
from kvfold.replay.pod.vocabulary import write_tokenizer
from kvfold.router.engines.usage import UsageReader
from kvfold.router.net.bodies import read_body
from kvfold.router.rendering.prompt import render
from kvfold.router.rendering.tokenizer import Tokenizer
from kvfold.tier import protocol
from kvfold.tier.announcer import Announcer
from kvfold.tier.protocol import Content
from kvfold.tier.service import Service
from tests.tier.rig import FULL, namespace, registration
from tests.wire import batch, removed, stored, tokens

from .measure import Row, interleaved

MOST = 15  # "about ten": larger input also fits the processor's caches less well
MIN_S = 0.05  # of one measurement

Work = Callable[[], object]


def rows(rounds: int) -> Iterator[Row]:
    logging.disable()
    gc.freeze()  # as the commands do, or one collection of the imports outweighs a measurement
    with TemporaryDirectory() as name, asyncio.Runner() as runner:
        folder = Path(name)
        chat = partial(_chat, runner, Tokenizer.load(str(write_tokenizer(folder))))
        cases: dict[str, tuple[int, Callable[[int], Work]]] = {
            "blocks in a batch, applied and removed": (512, _blocks),
            "blocks in a batch, decoded": (512, lambda n: partial(decode_batch, _stores(n))),
            "blocks in a lookup": (512, _lookup),
            "blocks in a snapshot, saved and loaded": (30_000, _snapshot),
            "batches held behind gaps": (1000, _gaps),
            "words in a chat, read and rendered": (6000, partial(chat, 1)),
            "messages in a chat, likewise": (100, lambda n: chat(n, 20)),
            "chunks of a reply": (500, _chunks),
            "batches in a log": (2000, partial(_log, folder, b"\n")),
            "batches in a log without line ends": (2000, partial(_log, folder, b"\r")),
            "pods in the settings": (100, partial(_settings, folder)),
            "chunks in a tier's store and lookup": (256, _tier),
        }
        for label, (usual, prepare) in cases.items():
            sizes = {"usual": prepare(usual), "tenfold": prepare(10 * usual)}
            took = interleaved(rounds, {size: partial(_cpu_ms, w) for size, w in sizes.items()})
            yield Row(f"ms for 10 x {usual} {label}", took["tenfold"], took["usual"], must=MOST)


def _cpu_ms(work: Work) -> float:
    began, runs = time.process_time(), 0
    while (took := time.process_time() - began) < MIN_S:
        work()
        runs += 1
    return 1000 * took / runs


def _stores(blocks: int) -> bytes:
    return batch(stored(range(1, blocks + 1), tokens(blocks, 70_000)))


def _blocks(count: int) -> Work:
    pod = PrefixIndex().add_pod("a", "m")
    both = _stores(count), batch(*(removed([each]) for each in range(count, 0, -1)))
    return lambda: [pod.apply(payload) for payload in both]


def _lookup(blocks: int) -> Work:
    (index := PrefixIndex()).add_pod("a", "m").apply(_stores(blocks))
    return partial(index.score, "m", tokens(blocks, 70_000))


def _snapshot(blocks: int) -> Work:
    (stream := Sequencer(PrefixIndex(seed=1).add_pod("a", "m"))).on_live(0, _stores(blocks), 0)

    def work() -> None:
        (saved,) = snapshot.decode(b"".join(snapshot.encode(1, [stream.save()]))).pods
        stream.cache.load(saved.blocks)

    return work


def _gaps(count: int) -> Work:
    def work() -> None:
        stream, payload = Sequencer(PrefixIndex().add_pod("a", "m"), can_replay=True), _stores(1)
        for seq in range(1, 2 * count, 2):
            stream.on_live(seq, payload, 0)
        for now in (10, 20):  # the replay socket is silent
            stream.on_time(now)
        assert stream.gaps == count

    return work


def _chat(runner: asyncio.Runner, tokenizer: Tokenizer, messages: int, words: int) -> Work:
    turns = [{"role": "user", "content": " river" * words}] * messages
    message = {"type": "http.request", "body": json.dumps({"messages": turns}).encode()}

    async def work() -> None:
        request = Request({"type": "http", "headers": []}, partial(asyncio.sleep, 0, message))
        render((await read_body(request, 1 << 30)).fields, "chat", tokenizer)

    return lambda: runner.run(work())


def _chunks(count: int) -> Work:
    def work() -> None:
        reader = UsageReader()
        for _ in range(count):
            reader.feed(200, b'data: {"usage":{"prompt_tokens":9}}\n\n')
        reader.usage()

    return work


def _log(folder: Path, end: bytes, batches: int) -> Work:
    records = [PodRecord("a", "m"), *(BatchRecord("a", n, _stores(1)) for n in range(batches))]
    path = folder / f"log-{end.hex()}-{batches}"
    path.write_bytes(end.join(map(msgspec.json.encode, records)))
    return lambda: list(Player().play(read_log(path)))


def _settings(folder: Path, pods: int) -> Work:
    path = folder / f"settings-{pods}"
    path.write_text("pods:\n" + "".join(f"- url: pod-{n}:8000\n" for n in range(pods)))
    return partial(load_settings, path)


def _tier(chunks: int) -> Work:
    service = Service(memoryview(bytearray(64 << 20)), Announcer(None, 1), 30)
    service.mapping_ids.add(b"t")
    keys = [protocol.Key(number.to_bytes(32), (0,)) for number in range(chunks)]
    messages = [
        registration(namespace([FULL], ranks=1), mapping_id=b"t"),
        protocol.PrepareStore(None, keys, [Content(bytes(128))] * chunks),
        protocol.Commit(),
        protocol.Lookup([key.hash for key in keys]),
        protocol.Clear(),
    ]
    frames = [[memoryview(protocol.encode(message))] for message in messages]
    return lambda: [service.answer(b"peer", each, 0) for each in frames]

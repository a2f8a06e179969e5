"""Two pods that share a tier, under traffic, and an index that hears from all three."""

import contextlib
import itertools
import random
from collections import Counter
from functools import partial

import msgspec
import zmq

from kvfold.config import GroupConfig
from kvfold.indexer import PrefixIndex, Prompt
from kvfold.indexer.core.shared_tier import TierCache
from kvfold.tier.client import Client
from kvfold.tier.layout import Group, Layout, Namespace
from tests.tier.rig import key_of

from ..truth.traffic import Traffic
from .engine import paged_cache, running_engine, settings_of
from .pod import TieredPod

ROUNDS, REQUESTS, QUERIES = 10, 16, 20  # the last two in each round
MARKER = Layout("marker", (Group("full_attention", 1),), ((1,),))


class Router:
    def __init__(self, address, events, layout):
        self.address, self.events, self.marks = address, events, itertools.count()
        self.index = PrefixIndex()
        groups = [
            GroupConfig(group_idx=i, kind=group.kind, attention_chunk_size=group.span)
            for i, group in enumerate(layout.groups)
            if group.kind == "chunked_local_attention"
        ]
        self.tier = TierCache("tier", self.index)
        # The last has nothing of its own, so its hit is the tier's.
        self.tier.users = tuple(self.index.add_pod(name, "m", groups=groups) for name in "abc")
        assert any(self.catch_up(patience_ms=200) for _ in range(100)), "never subscribed"

    def publish(self, number, batch):
        self.tier.users[number].apply(msgspec.msgpack.encode(batch))

    def catch_up(self, patience_ms=30_000):
        """The tier announces a new namespace after all that it had to say of the older ones."""
        name = f"marker {next(self.marks)}"
        with contextlib.closing(
            Client(self.address, name, Namespace(name, MARKER, 1), key=key_of(self.address))
        ):
            while self.events.poll(patience_ms):
                topic, _, payload = self.events.recv_multipart()
                if topic.endswith(name.encode()):
                    return True
                assert self.tier.try_apply(topic, payload)
        return False

    def predict(self, number, prompt):
        """As `TieredPod.observe`."""
        keys = prompt.lora, prompt.salt, [image[:2] for image in prompt.images]
        hits = {hit.pod: hit for hit in self.index.score("m", Prompt(prompt.tokens, *keys))}
        pod, empty = hits.get(self.tier.users[number]), hits.get(self.tier.users[-1])
        own = pod.by_medium.get("GPU", 0) if pod else 0
        return own, *(hit.hit_tokens if hit else 0 for hit in (empty, pod))


def simulate(tier, events, layout, seed, lag=1, sabotage=None, **options):
    """Gives a tally, or raises `WrongKV`. The second pod schedules asynchronously if it can."""
    r, tally, pods = random.Random(seed), Counter(), []
    order = r.choice(["LBHNC", "LBNHC", "BLHNC", "BLNHC"])
    with contextlib.ExitStack() as stack:
        socket = stack.enter_context(zmq.Context.instance().socket(zmq.SUB))
        socket.subscribe(b"")
        socket.connect(events)
        router = Router(tier["tier"], socket, layout)
        for number in range(2):
            batch_tokens, is_async = r.randint(130, 400), number == 1 and "drafts" not in options
            settings = settings_of(
                tier, layout, batch_tokens=batch_tokens, is_async=is_async, **options
            )
            tokens = r.randint(800, 1100)
            cache = paged_cache(settings, layout, blocks_for(layout, tokens), order)
            engine = stack.enter_context(running_engine(settings, cache, order))
            pods.append(TieredPod(engine, layout, r, partial(router.publish, number), tally, lag))
            if sabotage:
                SABOTAGE[sabotage](pods[-1])
        serve(pods, router, r, tally)
        assert [pod.leftovers() for pod in pods] == [[], []]
    return tally


def blocks_for(layout, tokens):
    """Room for the longest request, and in the groups that skip blocks for little more."""
    if all(group.kind == "mamba" for group in layout.groups):
        return 24  # a request holds only a state or two, however long it is
    sparse = any("full" in group.kind or "mla_" in group.kind for group in layout.groups)
    share = [2 if sparse and (g.span or g.kind == "mamba") else 1 for g in layout.groups]
    return sum(tokens // (g.block * n) for g, n in zip(layout.groups, share, strict=True))


def serve(pods, router, r, tally):
    layout, scheduler = pods[0].layout, pods[0].scheduler
    sizes = {scheduler.block_size, scheduler.hash_block_size, *(g.block for g in layout.groups)}
    traffic = Traffic(r, sorted(sizes), layout.keys)
    for number in range(ROUNDS):
        for _ in range(REQUESTS):
            prompt, reply = traffic.draw()[0], traffic.words(1, 20)
            traffic.served.append((prompt, reply, 0))
            for pod in r.choice([pods[:1], pods[1:], [r.choice(pods)] * 2, pods]):
                pod.submit(prompt, reply)
            for _ in range(r.choice([1, 2, 4, 8])):
                step(pods, r)
        if number in (3, 6):  # more decoding than the cache has room for, so that it preempts
            for _ in range(16):
                pods[number % 2].submit(r.choice(traffic.systems), traffic.words(60, 90))
        if number % 2:
            drain(pods, r)
        if number in (1, 5):
            assert r.choice(pods).scheduler.reset_prefix_cache(reset_connector=number == 1)
            for pod in pods:  # an idle engine publishes nothing
                pod.submit(r.choice(traffic.systems), [1])
        for pod in pods:
            pod.step(may_run_ahead=False)  # a step's events are sent when its output is read
        assert router.catch_up()
        for _ in range(QUERIES):
            compare(pods, router, traffic.draw()[0], tally)


def step(pods, r):
    for pod in pods:
        if r.random() < 0.02:
            pod.abort()
        if r.random() < 0.04:
            pod.abort_a_load()
        pod.step()


def drain(pods, r):
    for _ in range(3000):
        if not any(pod.is_busy() for pod in pods):
            return
        step(pods, r)
    raise TimeoutError("a pod never became idle")


def compare(pods, router, prompt, tally):
    for number, pod in enumerate(pods):
        observed, predicted = pod.observe(prompt), router.predict(number, prompt)
        tally["queries"] += 1
        tally["longer in the tier"] += observed[1] > observed[0]
        for what, theirs, ours in zip(("own", "tier", "whole"), observed, predicted, strict=True):
            tally[f"{what} hits mispredicted"] += theirs != ours
        tally["own hits too high"] += predicted[0] > observed[0]
        if observed[0] == predicted[0]:
            tally["unexplained"] += observed != predicted


def unpin(pod):
    """The blocks of a store are free to be reused at once."""
    side = pod.scheduler.connector._scheduler
    side._pool = Unpinning(side._pool)


class Unpinning:
    def __init__(self, pool):
        self.pool, self.touch, self.free_blocks = pool, len, len

    def __getattr__(self, name):
        return getattr(self.pool, name)


def swap_ranks(pod):
    """The async pod's ranks copy each other's part."""
    if pod.scheduler.scheduler_config.async_scheduling:
        pod.model = type(pod.model)(pod.layout.groups, pod.memories[::-1], False)


SABOTAGE = {"unpinned blocks": unpin, "swapped ranks": swap_ranks}

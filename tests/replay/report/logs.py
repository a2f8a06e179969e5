"""Logs of traffic on modelled pods, whose block pool shares no code with the report."""

import random

from kvfold.decoder import records
from kvfold.replay.pod.block_pool import BlockPool
from kvfold.replay.report.analysis import analyse
from tests.wire import batch


class Log:
    def __init__(self, pods="a", layout="full", blocks=4096, block_size=16):
        self.records = [records.StartRecord("0" * 16)]
        self.records += [records.PodRecord(name, "m", dp_rank=0) for name in pods]
        self.pools = {name: BlockPool(layout, blocks, block_size) for name in pods}
        self.seqs = dict.fromkeys(pods, 0)
        self.now, self.hit_tokens = 1.0, 0

    def serve(self, pod, prompt, reply=(0,), salt=None, after_s=0.1):
        self.now += after_s
        name, pool = len(self.records), self.pools[pod]
        request = pool.admit(prompt, len(reply), salt)
        hit, routed = request.cached_tokens, records.Routed(pod, 0, request.cached_tokens)
        self.records.append(
            records.QueryRecord("m", prompt, name, cache_salt=salt, routed=routed, t=self.now)
        )
        for token in reply:
            pool.step(request, token)
        pool.finish(request)
        payload = batch(*pool.take_events())
        self.records.append(records.BatchRecord(pod, self.seqs[pod], payload, self.now, 0))
        self.records.append(records.ResultRecord(name, {pod: records.Observed(hit)}, t=self.now))
        self.seqs[pod] += 1
        self.hit_tokens += hit

    def chats(self, requests, seed=0, reply_tokens=1):
        """Turns of a few chats, each on any pod."""
        chance, chats = random.Random(seed), {}
        for _ in range(requests):
            if len(chats.get(slot := chance.randrange(12), [0] * 999)) > 500:
                chats[slot] = words(70, slot % 3)
            prompt = chats[slot] + words(chance.randrange(1, 90), chance.random())
            reply = words(reply_tokens, chance.random())
            self.serve(*chance.choices(sorted(self.pools)), prompt, reply)
            chats[slot] = prompt + reply
        return self

    def findings(self):
        return analyse(("", record) for record in self.records)


def words(count, seed):
    return random.Random(seed).choices(range(50_000), k=count)


def classes(found):
    return found.hit, found.first_sight, found.elsewhere, found.evicted

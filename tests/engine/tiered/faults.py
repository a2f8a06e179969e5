"""One pod, and one thing that goes wrong or changes while it serves."""

import abc
import contextlib
import logging.handlers
import pkgutil
import random
import sys
import threading
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import vllm
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.lora.request import LoRARequest

import kvfold.tier.vllm
from kvfold.tier import weights
from kvfold.tier.client import Client
from kvfold.tier.vllm import adapters, watch

from ..truth import pod as truth_pod
from ..truth.layouts import Layout, full, mamba
from ..truth.traffic import Prompt
from .engine import paged_cache, running_engine, sent, settings_of
from .fleet import drain
from .pod import TieredPod

LAYOUT = Layout([full(16), mamba(16)])


@contextlib.contextmanager
def running_pod(tier, lag=None, worker=None, layout=LAYOUT):
    settings = settings_of(tier, layout)
    settings.parallel_config.worker_cls = worker or settings.parallel_config.worker_cls
    cache = paged_cache(settings, layout, 200, "LBHNC")
    with (
        mock.patch.object(watch, "history", watch.WeightHistory()),  # as in a process of its own
        running_engine(settings, cache, "LBHNC") as engine,
    ):
        yield TieredPod(engine, layout, random.Random(1), lambda _: None, Counter(), lag)


def new_prompt(images=()):
    return Prompt(random.choices(range(1, 1000), k=100), images=tuple(images))


def loads(pod, prompt):
    """Serves it with the pod's own cache empty. Whether a load was used, and whether one failed."""
    assert pod.scheduler.reset_prefix_cache()
    pod.tally.clear()
    pod.submit(prompt, [1, 2])
    for _ in range(100):
        pod.step()
    assert (pod.is_busy(), pod.leftovers()) == (False, [])
    return pod.tally["used loads"], pod.tally["failed loads"]


def image_named(tier, uuid):
    with running_pod(tier) as pod:
        prompt = new_prompt([(uuid, 20, 30)])
        other = Prompt(prompt.tokens, images=((uuid + "!", 20, 30),))
        return [loads(pod, each) for each in (prompt, prompt, other)]


def sources_named(tier, given):
    """For each `kv_transfer_params` of a request, the source that the tier is asked to use."""
    fetch = mock.patch.object(Client, "fetch", autospec=True, side_effect=Client.fetch)
    with running_pod(tier) as pod, fetch as spy:
        for params in given:
            sampling = partial(SamplingParams, extra_args={"kv_transfer_params": params})
            with mock.patch.object(truth_pod, "SamplingParams", sampling):
                loads(pod, new_prompt())
        return [call.args[-1] for call in spy.call_args_list]


def broken(tier, path):
    """A stored prompt and a new one while that raises, and the stored one afterwards."""
    with running_pod(tier) as pod:
        loads(pod, prompt := new_prompt())
        with mock.patch(path, side_effect=RuntimeError):
            during = [loads(pod, each) for each in (prompt, new_prompt())]
        return *during, loads(pod, prompt)


def wake_ups(tier):
    """How many came with stores under way, and how many threads they left."""
    with running_pod(tier, lag=12) as pod:
        threads, with_stores = threading.active_count(), 0
        for _ in range(5):
            pod.submit(new_prompt(), [1, 2])
            pod.step()
            with_stores += pod.scheduler.connector.has_pending_push_work()
            metadata = {(0, n): sent(r.get_handshake_metadata()) for n, r in enumerate(pod.ranks)}
            pod.scheduler.connector.set_xfer_handshake_metadata_pp_aware(metadata)
            drain([pod], pod.r)
        assert pod.leftovers() == []
        return with_stores, threading.active_count() - threads


def worker_called(tier, method, arguments, changes_weights):
    """The pod's load of what it had stored before, and another pod's of what it computed after."""
    worker, before, after = "vllm.v1.worker.gpu_worker.Worker", new_prompt(), new_prompt()
    with running_pod(tier, worker=worker) as pod:
        loads(pod, before)
        with contextlib.suppress(AttributeError):  # there is no model, so it gets no further
            getattr(pkgutil.resolve_name(worker), method)(None, *arguments)
        pod.weights = int(changes_weights)
        own = loads(pod, before)
        loads(pod, after)
        again = loads(pod, before)
    with running_pod(tier) as pod:
        return own, again, loads(pod, after)


def rolled_back(tier, folder):
    """The loads that a new pod uses, of a prompt that a pod computed with the wrong adapter."""
    prompt, number = Prompt(new_prompt().tokens, lora="a"), sum(b"a")

    def load(path):
        watch._loading_adapter(lambda *_: None, None, LoRARequest("a", number, path))

    def serve(pod, version, meanwhile=None):
        pod.weights = version
        pod.submit(prompt, [1, 2])
        if meanwhile:
            load(meanwhile)
        for _ in range(30):
            pod.step()

    with contextlib.chdir(folder), mock.patch.object(weights, "SETTLED_NS", 0):
        for path in ("adapter", "next"):
            Path(path).mkdir()
            Path(path, "adapter_model.safetensors").write_text(path)
        with running_pod(tier, layout=Layout([full(16)])) as pod:
            load("adapter")
            serve(pod, 1, meanwhile="next")
            load("adapter")
            serve(pod, 1)
        with running_pod(tier, layout=Layout([full(16)])) as pod:
            load("adapter")
            serve(pod, 0)
            return pod.tally["used loads"]


def adapter_written(tier, folder):
    """While its files are new, and afterwards: the last of five requests' load, and all reads."""
    prompt, found = Prompt(new_prompt().tokens, lora="a"), []
    with contextlib.chdir(folder), running_pod(tier) as pod:
        Path("adapter").mkdir()
        Path("adapter/adapter_model.safetensors").write_text("new")
        known = adapters.on_disk(pod.request("", prompt).lora_request)
        for settled_ns in (3600 * 10**9, 0):
            with (
                mock.patch("tests.engine.tiered.pod.adapters", on_disk=lambda _: known),
                mock.patch.object(weights, "SETTLED_NS", settled_ns),
                mock.patch.object(weights, "_read", wraps=weights._read) as read,
            ):
                found.append(([loads(pod, prompt) for _ in range(5)][-1], read.call_count))
    return found


def _with_a_new_hook(stack):
    base, hook = KVConnectorBase_V1, abc.abstractmethod(lambda self: None)
    stack.enter_context(mock.patch.object(base, "on_step", hook, create=True))
    stack.callback(setattr, base, "__abstractmethods__", base.__abstractmethods__)
    base.__abstractmethods__ |= {"on_step"}


def _with_a_new_argument(stack):
    def reset_cache(self, scope=None):
        pass

    stack.enter_context(mock.patch.object(KVConnectorBase_V1, "reset_cache", reset_cache))


def _without(path):
    def remove(stack):
        owner, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(owner)
        stack.callback(setattr, owner, name, vars(owner)[name])
        delattr(owner, name)

    return remove


RELEASES = {
    "the same": lambda _: None,
    "a new hook": _with_a_new_hook,
    "a new argument": _with_a_new_argument,
    "a moved class": _without("vllm.v1.metrics.cache_hit_source.CacheHitSource"),
    "a moved function": _without("vllm.v1.core.kv_cache_utils.to_event_extra_keys"),
    "a moved method": _without("vllm.lora.worker_manager.WorkerLoRAManager._load_adapter"),
}


def newer_release(tier, change):
    """The load of a prompt that was served before, and what kvfold has said."""
    said, log = logging.handlers.BufferingHandler(1000), logging.getLogger("kvfold")
    with contextlib.ExitStack() as stack:
        log.addHandler(said)
        stack.callback(log.removeHandler, said)
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.WARNING)
        stack.enter_context(mock.patch.object(vllm, "__version__", "1.0.0"))
        RELEASES[change](stack)
        sys.modules.pop("kvfold.tier.vllm.connector", None)
        found = kvfold.tier.vllm.connector_class()
        stack.enter_context(mock.patch.object(kvfold.tier.vllm, "KvfoldConnector", found))
        pod, prompt = stack.enter_context(running_pod(tier)), new_prompt()
        loads(pod, prompt)
        return loads(pod, prompt), " ".join(record.getMessage() for record in said.buffer)

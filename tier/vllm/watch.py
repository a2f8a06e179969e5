"""Tracks what a worker has done to its weights since it started.

vLLM tells a connector neither of a weight update nor of an adapter's load. So the worker's methods
for these are wrapped, to take note and then do as they did.
"""

import functools
import logging
import pkgutil
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import WorkerLoRAManager

from . import adapters
from .adapters import Adapter
from .faults import suppress_and_log

log = logging.getLogger(__name__)

# Any method with "weight" in its name counts as a change, unless it is known to make none.
CHANGES = ("apply_model", "load_model", "update_config")
NO_CHANGES = (
    "compute_weight_checksums",
    "has_incomplete_weight_update",
    "init_weight_transfer_engine",
    "shutdown_weight_transfer_engine",
    "supports_draft_weight_updates",
    "weights_allocation_context",
)
_Method = Callable[..., Any]


class WeightHistory:
    def __init__(self) -> None:
        self.has_changed = False  # the model's own weights
        self._loaded: dict[int, Adapter] = {}  # by number
        self._digests: dict[tuple[str, str], set[bytes | None]] = {}  # by name and path

    def may_load(self, adapter: Adapter | None) -> bool:
        """Return whether the tier's KV, with that adapter, is what this worker would compute."""
        is_loaded = adapter is None or self._loaded.get(adapter.number) == adapter
        return is_loaded and not self.has_changed

    def may_store(self, adapter: Adapter | None) -> bool:
        """Return whether it may store. vLLM's cache mixes all weights of one name and path."""
        is_mixed = adapter and len(self._digests.get((adapter.name, adapter.path), ())) > 1
        return self.may_load(adapter) and not is_mixed

    def note_change(self, method: str) -> None:
        if not self.has_changed:
            log.warning("leaving the tier until a restart, as %s may change the weights", method)
        self.has_changed = True

    def note_adapter(self, adapter: Adapter) -> None:
        # The engine picks weights by number, so open requests for the old path get the new ones.
        if (old := self._loaded.get(adapter.number)) and old.path != adapter.path:
            self._digests[old.name, old.path].add(adapter.digest)
        self._loaded[adapter.number] = adapter
        digests = self._digests.setdefault((adapter.name, adapter.path), set())
        if adapter.digest is None:
            log.warning("the adapter %r has no known files, so it gets no tier", adapter.name)
        elif digests and adapter.digest not in digests:
            why = "this engine's own cache may still have KV of its earlier weights"
            log.warning("storing nothing more for the adapter %r, as %s", adapter.name, why)
        digests.add(adapter.digest)


history = WeightHistory()  # a process has one worker, which outlives any connector


def begin(config: VllmConfig) -> None:
    worker = pkgutil.resolve_name(config.parallel_config.worker_cls)
    for name in dir(worker):
        is_named = "weight" in name and not name.startswith("_") and name not in NO_CHANGES
        if (is_named or name in CHANGES) and callable(getattr(worker, name)):
            _wrap(worker, name, _changing)
    if hasattr(worker, "sleep"):
        _wrap(worker, "sleep", _sleeping)
    _wrap(WorkerLoRAManager, "_load_adapter", _loading_adapter)


def _wrap(owner: type, name: str, around: _Method) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*args: object, **kwargs: object) -> object:
        return around(method, *args, **kwargs)

    if not hasattr(method, "is_watched"):
        vars(wrapped)["is_watched"] = True
        setattr(owner, name, wrapped)


def _changing(method: _Method, /, *args: object, **kwargs: object) -> object:
    history.note_change(method.__name__)
    return method(*args, **kwargs)


def _sleeping(method: _Method, /, *args: object, **kwargs: object) -> object:
    """Note a sleep at level 2. It discards the weights, and the engine can wake without them."""
    if kwargs.get("level", args[1] if args[1:] else 1) not in (0, 1):
        history.note_change("a sleep at level 2")
    return method(*args, **kwargs)


def _loading_adapter(method: _Method, /, *args: object, **kwargs: object) -> object:
    """Load an adapter. Its files identify it only if they are the same before and after."""
    before = request = None
    with suppress_and_log("identifying an adapter"):
        request = next(each for each in (*args, *kwargs.values()) if isinstance(each, LoRARequest))
        if type(request) is LoRARequest:  # a subclass may bring tensors of its own
            get_adapter_absolute_path(request.lora_path)  # which fetches one from a hub
            before = adapters.on_disk(request)
    loaded = method(*args, **kwargs)
    if request is None:
        history.note_change("an adapter's load")
        return loaded
    adapter = Adapter(request.lora_int_id, request.lora_name, request.lora_path, None)
    with suppress_and_log("identifying an adapter"):
        if before and before == adapters.on_disk(request):
            adapter = before
    history.note_adapter(adapter)
    return loaded

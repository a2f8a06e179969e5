"""Copies an engine's KV tensors as bytes. Pages go whole, as each kernel packs them its own way."""

import contextlib
import itertools
import logging
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..pages import HostPages, Region, Transfer

log = logging.getLogger(__name__)

STAGING_BYTES = 32 << 20  # of device memory; one block is staged even if it is larger


class Run(NamedTuple):
    """A `Region` of any device's memory."""

    storage: torch.Tensor  # of bytes
    offset: int
    stride: int
    length: int


def runs_of(layers: Iterable[torch.Tensor], blocks: int) -> list[Run]:
    """Return one group's runs. Layers that share memory count once; adjacent runs are joined."""
    found = (run for layer in layers for run in _runs_in(layer, blocks))
    joined: list[Run] = []
    for address, run in {run.storage.data_ptr() + run.offset: run for run in found}.items():
        last = joined[-1] if joined else None
        follows = last and last.storage.data_ptr() + last.offset + last.length == address
        shares = last and last.storage.data_ptr() == run.storage.data_ptr()
        if last and follows and shares and last.stride == run.stride:
            joined[-1] = last._replace(length=last.length + run.length)
        else:
            joined.append(run)
    return joined


def form_of(layer: torch.Tensor, blocks: int) -> str:
    """Return what decides the order of a page's bytes. The number of blocks does not."""
    sizes = layer.shape[0] // blocks, *layer.shape[1:]
    order = sorted((d for d, size in enumerate(sizes) if size > 1), key=layer.stride)
    return f"{layer.device.type} {layer.dtype} {sizes} {order}"


def _runs_in(layer: torch.Tensor, blocks: int) -> Iterator[Run]:
    """Yield a layer's runs. Its first dimension is blocks, or the kernel's smaller blocks."""
    view, width = layer.unflatten(0, (blocks, -1)), layer.element_size()
    storage = torch.empty(0, dtype=torch.uint8, device=layer.device).set_(layer.untyped_storage())
    length, outer = 1, list[range]()
    for stride, size in sorted(zip(view.stride()[1:], view.shape[1:], strict=True)):
        if stride == length and not outer:
            length *= size
        elif size > 1:
            outer.insert(0, range(0, size * stride, stride))
    for steps in itertools.product(*outer):
        offset = view.storage_offset() + sum(steps)
        yield Run(storage, offset * width, view.stride(0) * width, length * width)


def host_pages(groups: Sequence[Sequence[Run]], blocks: int) -> HostPages:
    regions = [[Region(memoryview(r.storage.numpy()), *r[1:]) for r in runs] for runs in groups]
    return HostPages(regions, blocks)


class DevicePages:
    """Pages on a GPU. They are gathered there, and copied one span at a time on a side stream.

    It works on the CPU too, which is how all but the stream and the pinning is tested there.
    """

    def __init__(self, groups: Sequence[Sequence[Run]], blocks: int, device: torch.device) -> None:
        self._views = [[_as_words(run, blocks) for run in runs] for runs in groups]
        self._page_bytes = [sum(run.length for run in runs) for runs in groups]
        size = max(STAGING_BYTES, *self._page_bytes)
        self._staging = torch.empty(size, dtype=torch.uint8, device=device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pinned: int | None = None
        self._to_pin: memoryview | None = None
        self._engine_thread = threading.current_thread()
        self._is_serving = False

    def mark(self) -> Callable[[], None]:
        """Return a function that waits for the work queued by now. Call on the engine's thread."""
        self._is_serving = True
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._staging.device))

        def wait() -> None:
            with self._on_device():
                event.synchronize()

        return wait

    def _on_device(self) -> torch.cuda.device:
        """Return the device's context. A new thread would otherwise take memory on device 0."""
        return torch.cuda.device(-1 if self._stream is None else self._staging.device)

    def attach(self, pool: memoryview) -> None:
        """Pin the pool when it is safe. From another thread, that spoils a CUDA graph's capture."""
        self._to_pin = None if self._stream is None else pool
        if self._is_serving or threading.current_thread() is self._engine_thread:
            self._pin()

    def _pin(self) -> None:
        """Pin the pool, so that it is copied by DMA while the engine computes."""
        pool, self._to_pin = self._to_pin, None
        if pool is None:
            return
        address = _as_tensor(pool).data_ptr()
        with self._on_device():
            error = int(torch.cuda.cudart().cudaHostRegister(address, len(pool), 0))
            if not error:
                self._pinned = address
                return
            with contextlib.suppress(RuntimeError):  # the next launch would report that error
                torch.ones(1, device=self._staging.device)
        log.warning("the pool cannot be pinned (CUDA error %d), so copies will be slow", error)

    def detach(self) -> None:
        self._to_pin = None
        if self._pinned is not None:
            with self._on_device():
                torch.cuda.cudart().cudaHostUnregister(self._pinned)
            self._pinned = None

    def copy(self, transfers: Sequence[Transfer], pool: memoryview, *, to_pool: bool) -> None:
        if not transfers:
            return
        self._pin()
        memory = _as_tensor(pool)
        with torch.inference_mode(), self._on_device(), torch.cuda.stream(self._stream):
            try:
                for group in {transfer.group for transfer in transfers}:
                    size = self._page_bytes[group]
                    pages = [
                        page for m in transfers if m.group == group for page in _pages(m, size)
                    ]
                    most = len(self._staging) // size
                    for start in range(0, len(pages), most):
                        self._copy_batch(group, pages[start : start + most], memory, to_pool)
            finally:
                if self._stream is not None:
                    self._stream.synchronize()

    def _copy_batch(
        self, group: int, pages: list["_Page"], pool: torch.Tensor, to_pool: bool
    ) -> None:
        staging = self._staging[: len(pages) * self._page_bytes[group]]
        ids = torch.tensor([page.block for page in pages]).to(staging.device, non_blocking=True)
        rows, columns, at = staging.view(len(pages), -1), [], 0
        for view in self._views[group]:
            length = view.shape[1] * view.element_size()
            columns.append((view, rows[:, at : at + length]))
            at += length
        for view, column in columns if to_pool else ():
            column.copy_(view.index_select(0, ids).view(torch.uint8))
        at = 0
        for offset, length in _joined(span for page in pages for span in page.spans):
            near, far = staging[at : at + length], pool[offset : offset + length]
            (far if to_pool else near).copy_(near if to_pool else far, non_blocking=True)
            at += length
        for view, column in () if to_pool else columns:
            aligned = column.clone(memory_format=torch.contiguous_format)
            view.index_copy_(0, ids, aligned.view(view.dtype))


class _Page(NamedTuple):
    block: int
    spans: list[tuple[int, int]]


def _pages(transfer: Transfer, page_bytes: int) -> Iterator[_Page]:
    """Yield each block of a transfer, with its spans in the slot."""
    left = list(reversed(transfer.slot))
    for block in transfer.blocks:
        spans, wanted = [], page_bytes
        while wanted:
            offset, length = left.pop()
            if length > wanted:
                left.append((offset + wanted, length - wanted))
            spans.append((offset, min(length, wanted)))
            wanted -= spans[-1][1]
        if block is not None:
            yield _Page(block, spans)


def _joined(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for offset, length in spans:
        if joined and sum(joined[-1]) == offset:
            joined[-1] = joined[-1][0], joined[-1][1] + length
        else:
            joined.append((offset, length))
    return joined


def _as_words(run: Run, blocks: int) -> torch.Tensor:
    """Return a view with a row for each block, in wide elements, which kernels index faster."""
    view = run.storage.as_strided((blocks, run.length), (run.stride, 1), run.offset)
    return view if any(number % 8 for number in run[1:]) else view.view(torch.int64)


def _as_tensor(memory: memoryview) -> torch.Tensor:
    with warnings.catch_warnings(action="ignore"):  # a received frame is read-only, and only read
        return torch.frombuffer(memory, dtype=torch.uint8)

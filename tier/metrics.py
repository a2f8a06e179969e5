"""Exports the server's status to Prometheus."""

from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from .protocol import PullStatus, Status, StatusWithDisk

_COUNTERS = {
    "lookups": "Lookups",
    "lookup_tokens": "Tokens looked up",
    "hit_tokens": "Tokens that lookups found",
    "stored_bytes": "Bytes of committed stores",
    "retrieved_bytes": "Bytes of committed retrieves",
    "evicted_chunks": "Chunks evicted to make room",
    "short_stores": "Stores cut short, for want of room or of their prefix",
    "missed_retrieves": "Retrieves of a chunk that had gone since its lookup",
    "expired_leases": "Leases that ran out before their commit",
    "refused_messages": "Messages answered with an error",
    "declined_loads": "Hits in the pool that the engine could compute sooner than load",
}
_DISK_GAUGES = {
    "size_bytes": "The most that the disk level may hold",
    "used_bytes": "Bytes on disk, with those being written or deleted",
    "files": "Files that can be served",
    "chunks": "Chunks in the disk's index",
    "unread_files": "Files from before the start that are yet to be recovered",
    "read_bytes_per_second": "The disk's measured rate, or 0 if it is not known",
    "read_queue_bytes": "Bytes that are being read, or wait to be",
    "write_queue_chunks": "Chunks that are being written, or wait to be",
    "write_budget_bytes": "Bytes that may be written now",
}
_DISK_COUNTERS = {
    "read_bytes": "Bytes read into the pool",
    "written_bytes": "Bytes of finished files",
    "evicted_files": "Files deleted to make room",
    "bad_files": "Files deleted because they were torn, corrupt or unreadable",
    "write_errors": "Writes and deletions that failed",
    "dropped_chunks": "Chunks not written, as the disk or the budget fell behind",
    "fetches": "Hits on disk that were fetched",
    "declined_fetches": "Hits on disk that the engine could compute sooner",
    "late_reads": "Reads given up, as computing would have ended",
}
_PULL_GAUGES = {
    "read_bytes_per_second": "The measured rate of pulls, or 0 if it is not known",
    "read_queue_bytes": "Bytes that are being pulled, or wait to be",
    "peers": "Peers that requests have lately named as their source",
}
_PULL_COUNTERS = {
    "read_bytes": "Bytes pulled into the pool",
    "served_bytes": "Bytes that peers have pulled from the pool",
    "failed_reads": "Lookups, reads and measurements that a peer did not answer",
    "corrupt_reads": "Reads that came with the wrong checksum",
    "refused_sources": "Requests whose source was not among the peers",
    "fetches": "Hits on a peer that were pulled",
    "declined_fetches": "Requests with a source that were left to the engine",
    "late_reads": "Reads given up, as computing would have ended",
}


class TierCollector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for name, text, value in (
            ("size_bytes", "The pool's size", status.size_bytes),
            ("used_bytes", "Bytes stored or reserved", status.used_bytes),
            ("leases", "Copies under way", status.leases),
            ("namespaces", "Namespaces with chunks or clients", len(status.namespaces)),
            ("chunks", "Chunks held", sum(each.chunks for each in status.namespaces)),
        ):
            yield GaugeMetricFamily(f"kvfold_tier_{name}", text, value)
        clients = GaugeMetricFamily("kvfold_tier_clients", "Clients", labels=["transport"])
        counts = Counter(client.transport for each in status.namespaces for client in each.clients)
        for transport in ("shm", "inline", "none"):
            clients.add_metric([transport], counts[transport])
        yield clients
        for name, value in msgspec.structs.asdict(status.counters).items():
            yield CounterMetricFamily(f"kvfold_tier_{name}", _COUNTERS[name], value)
        if isinstance(status, StatusWithDisk):
            yield from _of_disk(status)
        if status.pull:
            yield from _of_pulls(status.pull)


def _of_pulls(pull: PullStatus) -> Iterator[Metric]:
    for name, text in _PULL_GAUGES.items():
        yield GaugeMetricFamily(f"kvfold_tier_pull_{name}", text, getattr(pull, name))
    for counters in (pull.counters, pull.fetches):
        for name, value in msgspec.structs.asdict(counters).items():
            yield CounterMetricFamily(f"kvfold_tier_pull_{name}", _PULL_COUNTERS[name], value)


def _of_disk(status: StatusWithDisk) -> Iterator[Metric]:
    for name, text in _DISK_GAUGES.items():
        yield GaugeMetricFamily(f"kvfold_tier_disk_{name}", text, getattr(status.disk, name))
    for counters in (status.disk.counters, status.fetches):
        for name, value in msgspec.structs.asdict(counters).items():
            yield CounterMetricFamily(f"kvfold_tier_disk_{name}", _DISK_COUNTERS[name], value)

"""The records of an event log. docs/event-log.md gives the format."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

VERSION = 1

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Token = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_Time = Annotated[float, msgspec.Meta(gt=-1e15, lt=1e15)]  # seconds; 0 if it is not known


class _Record(msgspec.Struct, tag_field="kind", omit_defaults=True):
    pass


class Header(_Record, tag="header"):
    format: Literal["kvfold-log"]
    version: int


class StartRecord(_Record, tag="start"):
    """All earlier state is void. The snapshots that follow were saved under this seed."""

    seed: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}$")]
    t: _Time = 0.0


class PodRecord(_Record, tag="pod"):
    pod: str
    model: str
    groups: list[dict[str, object]] | None = None
    dp_rank: _Count | None = None
    tier: str | None = None
    t: _Time = 0.0


class BatchRecord(_Record, tag="batch"):
    pod: str
    seq: _Count
    payload: bytes
    t: _Time = 0.0
    dp_rank: _Count | None = None

    def rank(self) -> int | None:
        """Return the publisher's rank: as recorded, or else from the payload, if it is readable."""
        if self.dp_rank is not None:
            return self.dp_rank
        try:
            return _OUTLINE.decode(self.payload).dp_rank or 0
        except (msgspec.DecodeError, RecursionError):
            return None


class _BatchOutline(msgspec.Struct, array_like=True):
    ts: msgspec.Raw
    events: msgspec.Raw
    dp_rank: _Count | None = None


_OUTLINE = msgspec.msgpack.Decoder(_BatchOutline)


class TierRecord(_Record, tag="tier"):
    tier: str
    reachable: bool = True
    t: _Time = 0.0


class TierBatchRecord(_Record, tag="tier_batch"):
    tier: str
    seq: _Count
    topic: bytes
    payload: bytes
    t: _Time = 0.0


class AboutPublisher(_Record, kw_only=True):
    """A record about one publisher: a rank of a pod, or else a tier."""

    pod: str | None = None
    dp_rank: _Count = 0
    tier: str | None = None
    t: _Time = 0.0

    def __post_init__(self) -> None:
        if (self.pod is None) == (self.tier is None):
            raise ValueError("it needs either `pod` or `tier`")


class SnapshotRecord(AboutPublisher, tag="snapshot"):
    """A piece of a publisher's snapshot, taken after the batch `seq`."""

    seq: _Count
    data: bytes
    more: bool = False  # pieces follow


class RestartRecord(AboutPublisher, tag="restart"):
    pass


class RemovedRecord(AboutPublisher, tag="removed"):
    pass


class LostRecord(_Record, tag="lost"):
    """Records are missing from here to the next `start`."""

    cause: str = ""
    t: _Time = 0.0


class Image(msgspec.Struct):
    hash: str
    offset: _Token


class Observed(msgspec.Struct, omit_defaults=True):
    """The cache hit that the engine itself reported."""

    hit_tokens: _Count | None = None
    gpu_tokens: _Count | None = None
    dp_rank: _Count | None = None


class Routed(msgspec.Struct):
    """The pod that a gateway sent the prompt to, and the hit that it predicted there."""

    pod: str
    dp_rank: _Count = 0
    hit_tokens: _Count | None = None


class QueryRecord(_Record, tag="query"):
    model: str
    tokens: Sequence[_Token]
    id: str | int | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    mm: list[Image] | None = None
    observed: dict[str, Observed] | None = None
    routed: Routed | None = None
    t: _Time = 0.0
    only_decodes: bool = False  # an earlier query is the same request's prefill


class ResultRecord(_Record, tag="result"):
    id: str | int
    observed: dict[str, Observed] | None = None
    prompt_tokens: _Count | None = None  # by the engine's count
    served: bool = True
    ttft_s: Annotated[float, msgspec.Meta(ge=0, lt=1e15)] | None = None
    t: _Time = 0.0
    output_tokens: _Count | None = None
    hold_s: Annotated[float, msgspec.Meta(ge=0, lt=1e15)] = 0.0  # queued, before its query's `t`
    stream_events: _Count = 0  # if it had no usage


Record = (
    StartRecord
    | PodRecord
    | BatchRecord
    | TierRecord
    | TierBatchRecord
    | SnapshotRecord
    | RestartRecord
    | RemovedRecord
    | LostRecord
    | QueryRecord
    | ResultRecord
)

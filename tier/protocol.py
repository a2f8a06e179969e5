"""The tier's messages. Each is one msgpack frame, `[VERSION, [type, fields...]]`.

Over the inline transport, a second frame carries the KV bytes. A client has one request under way
and one lease at most: whatever it sends next ends the lease that it had.
"""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from ..config.addresses import Endpoints
from ..config.settings import MAX_GROUPS
from .layout import BlockSize, Name, Ranks

VERSION = 3  # a message is an array, so even a new field with a default needs a new version
MAX_MESSAGE_BYTES = 64 << 20  # without the KV bytes
MAX_KEY_CHARS = 16_384
MAX_INLINE_BYTES = 1 << 30
MAX_CHUNKS = 1 << 18  # in one message; 4 million tokens in chunks of 16

Hash = Annotated[bytes, Meta(min_length=1, max_length=64)]  # covers the whole prefix
Span = tuple[int, int]  # offset and length, in bytes
Slot = tuple[Span, ...]  # where one group's part of one chunk lies, in order
Transport = Literal["shm", "inline", "none"]
_T = TypeVar("_T")


class TierError(Exception):
    """The tier cannot be reached, or has refused."""


class Key(Struct, frozen=True, array_like=True, gc=False):
    """Names parts of one chunk, in the namespace and for the rank that the client registered."""

    hash: Hash
    groups: Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=MAX_GROUPS)]


class Content(Struct, frozen=True, array_like=True, gc=False):
    """The tokens and keys that a chunk's KV events carry."""

    tokens: bytes  # with the lookahead; 32 bits each, in this machine's order
    lora_name: str | None = None
    extra_keys: tuple[str | tuple[str, int], ...] | None = None

    def __post_init__(self) -> None:
        """Limit the keys, which lie outside the pool. msgspec crashes on `max_length` here."""
        has_keys = self.lora_name or self.extra_keys
        if has_keys and len(repr((self.lora_name, self.extra_keys))) > MAX_KEY_CHARS:
            raise ValueError(f"a chunk's keys are over {MAX_KEY_CHARS} characters")


class EventsHost(Struct, frozen=True, array_like=True):
    """Where a pod listens for subscribers to its own events."""

    address: Name  # an IP address, or * for all
    network: int  # the namespace in which that address has its meaning


class _Message(Struct, tag=True, array_like=True, forbid_unknown_fields=True):
    pass


class Register(_Message):
    instance: Name
    model: Name
    world_size: Ranks
    layout: bytes  # a `Layout`, in msgpack
    block_size: BlockSize
    mla: bool
    rank: Annotated[int, Meta(ge=0)] | None = None  # None for a client that only looks up
    mapping_id: bytes | None = None  # comes with the pool, if the client has mapped it
    events_host: EventsHost | None = None  # asks for the tier's events there too


class Lookup(_Message):
    hashes: Annotated[list[Hash], Meta(max_length=MAX_CHUNKS)]  # from the prompt's start


class Fetch(_Message):
    """A lookup of what is sooner than computing. It gets `Wait` if a disk or a peer has more."""

    hashes: Annotated[list[Hash], Meta(max_length=MAX_CHUNKS)]
    own_tokens: Annotated[int, Meta(ge=0)]  # the engine's own hit
    tokens_per_s: Annotated[float, Meta(ge=0)]  # at which it would compute the rest; 0 if unknown
    pull_from: Name | None = None  # HOST:PORT of another tier that may have more


class Poll(_Message):
    """Asks whether the fetch of a `Wait` has ended."""

    number: int


class PrepareStore(_Message):
    parent: Hash | None
    keys: Annotated[list[Key], Meta(max_length=MAX_CHUNKS)]  # of chunks that follow one another
    contents: Annotated[list[Content], Meta(max_length=MAX_CHUNKS)]


class PrepareRetrieve(_Message):
    keys: Annotated[list[Key], Meta(max_length=MAX_CHUNKS)]


class Commit(_Message):
    pass


class Ping(_Message):
    """Keeps a registration alive, and abandons any lease."""


class Clear(_Message):
    """Empties the client's namespace."""


class GetStatus(_Message):
    pass


class PeerLookup(_Message):
    """From another tier, which does not register. It can send this, `PeerRetrieve` and `Commit`."""

    namespace: str
    hashes: Annotated[list[Hash], Meta(max_length=MAX_CHUNKS)]


class PeerRetrieve(_Message):
    namespace: str
    parts: list[tuple[Hash, Annotated[int, Meta(ge=0)]]]  # of any group and rank, by number


class PeerFound(_Message):
    chunks: list[tuple[bytes, Content]]  # the leading ones, with a byte for each part: 1 if ready


class Leased(_Message):
    """Where a peer's Transfer Engine can read the parts."""

    port: int
    pool: Annotated[int, Meta(ge=0)]  # its address in the source's memory
    pool_bytes: Annotated[int, Meta(ge=1)]
    slots: list[Slot]

    def __post_init__(self) -> None:
        """Check what goes on to the Transfer Engine as addresses."""
        spans = (span for slot in self.slots for span in slot)
        if not all(0 <= at <= at + length <= self.pool_bytes for at, length in spans):
            raise ValueError("a slot lies outside the pool")
        if self.pool + self.pool_bytes >= 1 << 64:
            raise ValueError("the pool lies outside any memory")


class Checksum(_Message):
    """Answers a peer's commit: the XXH3 of all that it had leased."""

    digest: bytes


class Registered(_Message):
    namespace: str
    transport: Transport


class Found(_Message):
    hit: int  # chunks that every group serves on every rank
    known: int  # leading chunks that need not be stored again for later ones to count


class Wait(_Message):
    """A hit is on its way to the pool. Look it up again once it has come, or after `seconds`."""

    number: int
    seconds: float


class Prepared(_Message):
    """A slot for each group of each key; None for a part that is not to be copied."""

    slots: list[Slot | None]


class Done(_Message):
    # False for a miss, a lease that had run out, or a fetch that goes on. After `Clear` and `Ping`,
    # False while a crash could still undo a clear.
    ok: bool = True


class Refused(_Message):
    reason: str


class ClientStatus(Struct):
    instance: str
    rank: int | None
    transport: Transport
    events: Endpoints | None = None  # where its namespace is published for it
    load_tokens_per_second: int = 0  # of its engine, from the pool; 0 if unknown


class NamespaceStatus(Struct):
    namespace: str
    model: str
    chunk_tokens: int
    chunks: int
    clients: list[ClientStatus]
    tokens: int = 0
    capacity_tokens: int = 0  # if it had the pool to itself, and every part of each chunk
    bytes_per_token: int = 0  # that a fetch must bring, for all ranks


class Counters(Struct):
    """The counts since the server started."""

    lookups: int = 0
    lookup_tokens: int = 0
    hit_tokens: int = 0
    stored_bytes: int = 0
    retrieved_bytes: int = 0
    evicted_chunks: int = 0
    short_stores: int = 0
    missed_retrieves: int = 0
    expired_leases: int = 0
    refused_messages: int = 0
    declined_loads: int = 0


class FetchCounters(Struct):
    fetches: int = 0
    declined_fetches: int = 0
    late_reads: int = 0


class PullCounters(Struct):
    read_bytes: int = 0
    served_bytes: int = 0
    failed_reads: int = 0
    corrupt_reads: int = 0
    refused_sources: int = 0


class PullStatus(Struct):
    host: str  # the IP address at which it answers its peers
    port: int
    read_bytes_per_second: int = 0  # of its own pulls; 0 if unknown
    read_queue_bytes: int = 0
    peers: int = 0  # that requests have lately named
    counters: PullCounters = msgspec.field(default_factory=PullCounters)
    fetches: FetchCounters = msgspec.field(default_factory=FetchCounters)


class Status(_Message):
    size_bytes: int
    used_bytes: int
    leases: int
    namespaces: list[NamespaceStatus]
    counters: Counters
    pull: PullStatus | None = None


class DiskCounters(Struct):
    read_bytes: int = 0
    written_bytes: int = 0
    evicted_files: int = 0
    bad_files: int = 0
    write_errors: int = 0
    dropped_chunks: int = 0


class DiskStatus(Struct):
    size_bytes: int = 0
    used_bytes: int = 0
    files: int = 0
    chunks: int = 0
    unread_files: int = 0
    read_bytes_per_second: int = 0
    read_queue_bytes: int = 0
    write_queue_chunks: int = 0
    write_budget_bytes: int = 0
    counters: DiskCounters = msgspec.field(default_factory=DiskCounters)


class StatusWithDisk(Status):
    disk: DiskStatus = msgspec.field(default_factory=DiskStatus)
    fetches: FetchCounters = msgspec.field(default_factory=FetchCounters)


Request = (
    (Register | Ping | Clear | GetStatus)
    | (Lookup | Fetch | Poll)
    | (PrepareStore | PrepareRetrieve | Commit)
)
PeerRequest = PeerLookup | PeerRetrieve | Commit
Reply = (Registered | Found | Wait | Prepared | Done | Refused | Status | StatusWithDisk) | (
    PeerFound | Leased | Checksum
)
_ENVELOPES = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])
_REQUESTS: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_PEER_REQUESTS: msgspec.msgpack.Decoder[PeerRequest] = msgspec.msgpack.Decoder(PeerRequest)
_REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


def encode(message: Request | PeerRequest | Reply) -> bytes:
    return msgspec.msgpack.encode((VERSION, message))


def decode_request(frame: bytes | memoryview) -> Request:
    return _decode(frame, _REQUESTS)


def decode_peer_request(frame: bytes | memoryview) -> PeerRequest:
    return _decode(frame, _PEER_REQUESTS)


def decode_reply(frame: bytes | memoryview) -> Reply:
    return _decode(frame, _REPLIES)


def _decode(frame: bytes | memoryview, decoder: "msgspec.msgpack.Decoder[_T]") -> _T:
    if len(frame) > MAX_MESSAGE_BYTES:
        raise TierError(f"a message has {len(frame)} bytes, and the limit is {MAX_MESSAGE_BYTES}")
    try:
        version, message = _ENVELOPES.decode(frame)
        if version == VERSION:
            return decoder.decode(message)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise TierError(f"not a message of the tier's protocol: {str(error)[:200]}") from None
    versions = f"protocol version {version} came, where {VERSION} is spoken"
    raise TierError(f"{versions}; give the server and the engines one release of kvfold")

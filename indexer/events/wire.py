"""The frames of vLLM's event protocol, and the options of a socket that reads them."""

import zmq

from ...cext.wire.batch import MAX_PAYLOAD_BYTES

SEQ_BYTES = 8
END_OF_REPLAY = b"\xff" * SEQ_BYTES
# An idle engine and a vanished host look the same, so let TCP tell them apart.
_KEEPALIVE = {
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 10,
    zmq.TCP_KEEPALIVE_INTVL: 5,
    zmq.TCP_KEEPALIVE_CNT: 3,
}


def is_batch(frames: list[bytes]) -> bool:
    """Whether the last two frames are a sequence number and a payload."""
    return len(frames) >= 2 and len(frames[-2]) == SEQ_BYTES


def replay_request(start_seq: int) -> list[bytes]:
    return [b"", start_seq.to_bytes(SEQ_BYTES)]


def options_for(kind: int, endpoint: str) -> dict[zmq.SocketOption, int]:
    # With IPV6 on, a name such as localhost may resolve to an address that nobody has bound.
    options = {zmq.LINGER: 0, zmq.IPV6: int("[" in endpoint), **_KEEPALIVE}
    options[zmq.MAXMSGSIZE] = MAX_PAYLOAD_BYTES  # or it would be in memory before it is refused
    # Up to vLLM 0.32, a reader of replays that pushes back loses replies.
    return options | {zmq.RCVHWM: 0} if kind == zmq.DEALER else options

import pytest
import zmq

from kvfold.cext import frames


@pytest.mark.parametrize("is_native", {frames.IS_NATIVE, False})
def test_messages_come_whole_and_then_none(monkeypatch, is_native):
    monkeypatch.setattr(frames, "IS_NATIVE", is_native)
    messages = [[b""], [b"", b"\0" * 8, b"x" * 100_000], [b"a"] * 9]
    with zmq.Context() as context, context.socket(zmq.PAIR) as a, context.socket(zmq.PAIR) as b:
        a.bind("inproc://frames")
        b.connect("inproc://frames")
        for message in messages:
            a.send_multipart(message)
        assert [frames.receive(b) for _ in range(4)] == [*messages, None]
    with pytest.raises(zmq.ZMQError):
        frames.receive(b)

import pytest
import zmq

from kvfold.cext.wire import zmq_recv


@pytest.mark.parametrize("is_native", {zmq_recv.IS_NATIVE, False})
def test_messages_come_whole_and_then_none(monkeypatch, is_native):
    monkeypatch.setattr(zmq_recv, "IS_NATIVE", is_native)
    messages = [[b""], [b"", b"\0" * 8, b"x" * 100_000], [b"a"] * 9]
    with zmq.Context() as context, context.socket(zmq.PAIR) as a, context.socket(zmq.PAIR) as b:
        a.bind("inproc://frames")
        b.connect("inproc://frames")
        for message in messages:
            a.send_multipart(message)
        assert [zmq_recv.receive(b) for _ in range(4)] == [*messages, None]
    with pytest.raises(zmq.ZMQError):
        zmq_recv.receive(b)

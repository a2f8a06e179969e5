import zmq

IS_NATIVE: bool

def receive(socket: zmq.Socket[bytes]) -> list[bytes] | None: ...

"""The Cython code: payload reader, index, costs and the fold. Only `wire.zmq_recv` does I/O."""

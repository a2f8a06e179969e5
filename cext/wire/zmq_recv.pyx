"""Receives a ZMQ message's frames straight from the libzmq that pyzmq has loaded.

pyzmq's own `recv_multipart` takes about as long as applying a batch does. It is the fallback where
libzmq's functions cannot be reached.
"""

import os

import zmq

from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport uint64_t, uintptr_t
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym


cdef struct Frame:  # zmq_msg_t, whose size is part of libzmq's ABI
    uint64_t opaque[8]


ctypedef int (*Step)(Frame *) noexcept
ctypedef int (*Receive)(Frame *, void *socket, int flags) noexcept
ctypedef char *(*Data)(Frame *) noexcept
ctypedef size_t (*Size)(Frame *) noexcept

_extension = getattr(zmq.backend, "cython", None) and zmq.backend.cython._zmq.__file__
cdef bytes path = os.fsencode(_extension or os.devnull)
cdef void *library = dlopen(path, RTLD_LAZY)


cdef void *_function(const char *name) noexcept:
    return dlsym(library, name) if library else NULL


cdef Step init = <Step>_function("zmq_msg_init")
cdef Step close = <Step>_function("zmq_msg_close")
cdef Step has_more = <Step>_function("zmq_msg_more")
cdef Receive read = <Receive>_function("zmq_msg_recv")
cdef Data data = <Data>_function("zmq_msg_data")
cdef Size size = <Size>_function("zmq_msg_size")
cdef int NOBLOCK = zmq.NOBLOCK
IS_NATIVE = read != NULL  # a build exports all of them or none


def receive(socket):
    """Return the frames of the next message, or None if no message is waiting."""
    if not IS_NATIVE:
        return socket.recv_multipart() if socket.get(zmq.EVENTS) & zmq.POLLIN else None
    cdef void *handle = <void *><uintptr_t>socket.underlying
    cdef Frame frame
    cdef list frames = []
    init(&frame)
    try:
        while True:
            if read(&frame, handle, NOBLOCK) >= 0:
                frames.append(data(&frame)[:size(&frame)])
                if not has_more(&frame):
                    return frames
            elif errno == EAGAIN:  # a message's frames arrive all together
                return None
            elif errno != EINTR:
                raise zmq.ZMQError(<int>errno)
    finally:
        close(&frame)

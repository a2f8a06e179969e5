"""Stands in for `mooncake.engine`, on loopback alone. It has only the calls that kvfold makes."""

import ctypes
import itertools
import socket
import socketserver
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

READ = struct.Struct("QQ")  # an address and a length
TIMEOUT_S = 3
STEP = 1 << 16
LINK = threading.Lock()


def bytes_per_s():
    """The link's rate, which `faulty` replaces."""
    return float("inf")


class TransferEngine:
    def initialize(self, name, *_):
        regions = self._regions = []

        class Reader(socketserver.StreamRequestHandler):
            def handle(self):
                at, length = READ.unpack(self.rfile.read(READ.size))
                if any(start <= at and at + length <= start + size for start, size in regions):
                    self.wfile.write(ctypes.string_at(at, length))

        socketserver.TCPServer.request_queue_size = socket.SOMAXCONN
        self._server = socketserver.ThreadingTCPServer((name.rpartition(":")[0], 0), Reader)
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self._lanes, self._batches, self._numbers = ThreadPoolExecutor(64), {}, itertools.count(1)
        return 0

    def get_rpc_port(self):
        return self._server.server_address[1]

    def register_memory(self, address, size):
        self._regions.append((address, size))
        return 0

    def send_probe(self, peer):
        return 0

    def batch_transfer_async_read(self, peer, local, remote, length):
        number = next(self._numbers)
        self._batches[number] = self._lanes.submit(_read, peer, *local, *remote, *length)
        return number

    def transfer_check_status(self, number):
        if not self._batches[number].done():
            return 0
        return -1 if self._batches.pop(number).exception() else 1


def _read(peer, local, remote, length):
    host, _, port = peer.rpartition(":")
    with socket.create_connection((host, int(port)), TIMEOUT_S) as connection:
        connection.sendall(READ.pack(remote, length))
        while length:
            if not (data := connection.recv(min(length, STEP))):
                raise ConnectionError
            if (rate := bytes_per_s()) < float("inf"):
                with LINK:
                    time.sleep(len(data) / rate)
            ctypes.memmove(local, data, len(data))
            local, length = local + len(data), length - len(data)

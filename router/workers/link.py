"""The Unix socket between the main process and one worker. Messages arrive in the order sent.

A message is a handler's name and its arguments. Those of every request are plain values, which
`marshal` encodes fastest, and `call` pickles all others. Both trust the sender, so the socket is a
pair that has no address.
"""

import asyncio
import itertools
import logging
import marshal
import pickle
import socket
import struct
from collections.abc import Callable, Coroutine
from functools import partial
from types import CoroutineType
from typing import Any

from ..net.errors import ApiError

log = logging.getLogger(__name__)

_LENGTH = struct.Struct("=Q")  # before each batch of messages


class LinkError(Exception):
    """The other process has gone, or its handler has failed."""


class Link(asyncio.Protocol):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed = asyncio.Event()
        self.handlers: dict[str, Callable[..., Any]] = {
            "ask": self._on_ask,
            "call": self._on_call,
            "cancel": self._on_cancel,
            "answer": self._on_answer,
            "error": self._on_error,
        }
        self._outbox: list[tuple[str, tuple[Any, ...]]] = []
        self._will_flush = False
        self._partial, self._wanted = bytearray(), 0  # the start of a batch, and its least size
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[Any]] = {}

    async def open(self, end: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=end)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def tell(self, name: str, *plain: Any) -> None:
        """Send a message that needs no answer. Those of one turn of the event loop go together."""
        self._outbox.append((name, plain))
        if not self._will_flush:
            self._will_flush = True
            self._loop.call_soon(self.flush)

    async def ask(self, name: str, *plain: Any) -> Any:
        """Return what the handler does, or raise its `ApiError`. Cancelling this cancels it."""
        if self.closed.is_set():
            raise LinkError("the other process has gone")
        number = next(self._numbers)
        answer = self._asked[number] = self._loop.create_future()
        self.tell("ask", number, name, plain)
        try:
            return await answer
        finally:
            if self._asked.pop(number, None):
                self.tell("cancel", number)

    async def call(self, name: str, *arguments: Any, **options: Any) -> Any:
        """As `ask`, with any values that can be pickled."""
        return pickle.loads(await self.ask("call", name, pickle.dumps((arguments, options))))

    def flush(self) -> None:
        batch, self._outbox, self._will_flush = self._outbox, [], False
        if batch and not self._transport.is_closing():
            try:
                data = marshal.dumps(batch, 2)  # later versions spend time on shared references
            except ValueError:  # a bug, after which the other end must not wait for ever
                self._transport.abort()
                raise
            self._transport.write(_LENGTH.pack(len(data)) + data)

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()
        for task in self._answering.values():
            task.cancel()
        for number in list(self._asked):
            self._settle(number, LinkError("the other process has gone"))

    def data_received(self, data: bytes) -> None:
        if self._partial:
            self._partial += data
            if len(self._partial) < self._wanted:
                return
            data = bytes(self._partial)
            self._partial.clear()
        self._will_flush, handlers, start, size = True, self.handlers, 0, len(data)
        while start < size:
            end = first = start + _LENGTH.size
            if first > size or (end := first + _LENGTH.unpack_from(data, start)[0]) > size:
                self._partial += data[start:]
                self._wanted = end - start
                break
            for name, plain in marshal.loads(data[first:end]):
                try:
                    handlers[name](*plain)
                except Exception:  # one request's fault must not end the others
                    log.exception("the message %r has failed", name)
            start = end
        if self._outbox:
            self.flush()
        self._will_flush = False

    def _on_ask(self, number: int, name: str, plain: tuple[Any, ...]) -> None:
        try:
            result = self.handlers[name](*plain)
        except Exception as error:
            return self._tell_error(number, error)
        if type(result) is not CoroutineType:
            return self.tell("answer", number, result)
        task = self._answering[number] = self._loop.create_task(result)
        return task.add_done_callback(partial(self._on_done, number))

    def _on_call(self, name: str, pickled: bytes) -> Coroutine[None, None, bytes]:
        async def call() -> bytes:
            result = self.handlers[name](*arguments, **options)
            return pickle.dumps(await result if asyncio.iscoroutine(result) else result)

        arguments, options = pickle.loads(pickled)
        return call()

    def _on_done(self, number: int, task: asyncio.Task[Any]) -> None:
        del self._answering[number]
        if task.cancelled():
            self.tell("error", number, None)
        elif error := task.exception():
            self._tell_error(number, error)
        else:
            self.tell("answer", number, task.result())

    def _tell_error(self, number: int, error: BaseException) -> None:
        if isinstance(error, ApiError):
            self.tell("error", number, (error.status, str(error), error.code, dict(error.headers)))
            return
        if not isinstance(error, LinkError):
            log.error("a call from another process has failed", exc_info=error)
        self.tell("error", number, None)

    def _on_cancel(self, number: int) -> None:
        if task := self._answering.get(number):
            task.cancel()

    def _on_answer(self, number: int, result: Any) -> None:
        if (answer := self._asked.pop(number, None)) and not answer.done():
            answer.set_result(result)

    def _on_error(self, number: int, refusal: tuple[Any, ...] | None) -> None:
        self._settle(number, ApiError(*refusal) if refusal else LinkError("a call has failed"))

    def _settle(self, number: int, error: Exception) -> None:
        if (answer := self._asked.pop(number, None)) and not answer.done():
            answer.set_exception(error)

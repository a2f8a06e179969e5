"""One pod's reply on its way to the client. It is held back until it shows that it is one."""

import asyncio

from starlette.types import Scope, Send

from ..engines.failures import Failure, failure_in, failure_of, is_preamble
from ..net import relay
from ..net.buffers import ROOM
from ..net.errors import ApiError
from ..net.upstream import Connection, HttpError, LateReply, NoReply
from ..telemetry.telemetry import warn
from .response_reader import Witness

PREAMBLE_S = 0.25  # for which a stream's opening events wait to see if an error follows them
MAX_PREAMBLE_BYTES = 256 << 10
MOVE_GAP_S = 0.01  # between the requests that leave a pod together
FROZEN = Failure("stalled", "it is frozen")


class Reply(Witness):
    _reply: Connection | None = None
    _moved_for: Failure | None = None

    async def relay(self, reply: Connection, scope: Scope, send: Send) -> bool:
        """False if the client has had nothing, and another attempt is in order."""
        self._reply, health, job = reply, self._health, self._job
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(self._gateway.settings.reply_timeout_s, self._time_out)
        health.give_ups.add(self._give_up)
        if (room := scope.get(ROOM)) and room.size:
            room.give_up = self._drop_body
        try:
            relay.send_request(reply, scope, job.handed_over or job.body, self.rank_header)
            start = await self._start_of(reply)
            failure = self._failure_at(reply.status, start)
            if failure and self._routing.retry(self._target, failure):
                return False
            self.begin(reply.status, failure)
            if room and room.size and self._drop_body():
                room.complete(0)
            await relay.relay_reply(reply, start, send, self.headers(), self.on_chunk)
            self.usage.end()
        except HttpError as error:
            return self._after_failure(reply, error)
        finally:
            self._deadline.cancel()
            health.give_ups.discard(self._give_up)
            if room:
                room.give_up = None
        return True

    def move(self, failure: Failure, *, may_fail: bool = True) -> None:
        may_move = self._routing.has_other if may_fail else self._routing.may_retry
        is_free = may_fail or not self.status  # one that has begun would break off
        if self._reply and is_free and not self._moved_for and may_move(self._target, failure):
            self._moved_for = failure
            self._reply.fail(failure.cause)

    async def _start_of(self, reply: Connection) -> bytes:
        """The first of the body. An engine sends a stream's head before it has done any work."""
        while not reply.status:
            await reply.more()
        headers = dict(reply.headers)
        is_stream = headers.get(b"content-type", b"").startswith(b"text/event-stream")
        if reply.status == 200 and (is_stream or b"content-length" in headers):
            while not reply.has_news():
                await reply.more()
        start = reply.take()
        if is_stream and not reply.is_whole and reply.status == 200 and is_preamble(start):
            return await self._past_preamble(reply, start)
        return start

    async def _past_preamble(self, reply: Connection, start: bytes) -> bytes:
        try:
            async with asyncio.timeout(None if self._job.waits_for_token else PREAMBLE_S):
                while not reply.is_whole and len(start) < MAX_PREAMBLE_BYTES:
                    await reply.more()
                    if not is_preamble(start := start + reply.take()):
                        break
        except TimeoutError:
            pass
        return start + reply.take()

    def _failure_at(self, status: int, start: bytes) -> Failure | None:
        if status != 200:
            return failure_of(status)
        return failure_in(start, is_stream=self._job.streams) if self._job.uses_engine else None

    def _on_body(self) -> None:
        self._deadline.cancel()

    def _time_out(self) -> None:
        assert self._reply
        seconds = self._gateway.settings.reply_timeout_s
        cause = f"nothing came in {seconds:g} s; see the setting `reply_timeout_s`"
        self._reply.fail(cause, LateReply)

    def _give_up(self) -> None:
        assert self._reply
        self._moved_for = FROZEN
        self._reply.fail(FROZEN.cause)

    def _drop_body(self) -> bool:
        assert self._reply
        if self._reply.transport.get_write_buffer_size():
            return False
        self._job.drop_body()
        return True

    def _after_failure(self, reply: Connection, error: HttpError) -> bool:
        name, is_late = self._pod.name, isinstance(error, LateReply)
        if self.status:  # the client's connection now ends without a clean finish
            self.fail(Failure("broke_off", f"a reply broke off ({error})"), "broke_off")
            return True
        if is_late:
            self.fail(failure := Failure("timeout", str(error)))
        elif reply.status or isinstance(error, NoReply) or self._moved_for:
            failure = self._moved_for or Failure("no_reply", f"a request got no reply ({error})")
            if self._routing.retry(self._target, failure):
                if self._moved_for:
                    others = sum(not each.has_token for each in self._progress.open - {self})
                    self._routing.attempts.pause_s = others * MOVE_GAP_S
                return False
            warn(self._decision, f"pod {name}: {failure.cause}")
        else:
            self.fail(failure := Failure("broke_off", f"a reply cannot be passed on ({error})"))
        said = "no pod answered" if self._job.is_preflight else f"pod {name}: {failure.cause}"
        raise ApiError(504 if is_late else 502, said)

"""One pod's reply on its way to the client."""

import asyncio
import time

from starlette.types import Scope, Send

from . import proxy
from .errors import ApiError
from .monitor import warn
from .upstream import Connection, HttpError, LateReply, NoReply
from .witness import Witness


class Reply(Witness):
    async def relay(self, reply: Connection, scope: Scope, send: Send) -> None:
        """Raises `NoReply` if another attempt is in order."""
        self.source = self._reply = reply
        pod, health, job = self._pod, self._health, self._job
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(self._gateway.settings.reply_timeout_s, self._time_out)
        health.give_ups.add(self._give_up)
        try:
            proxy.send_request(reply, scope, job.handed_over or job.body, self.rank_header)
            await proxy.relay_reply(reply, send, self.headers(), self.on_chunk)
        except HttpError as error:
            health.request_failed(time.monotonic())
            self._after_failure(pod.name, error)
        except asyncio.CancelledError:
            if self._deadline.cancelled():  # its body has begun; many clients leave at [DONE]
                pod.note_status(reply.status)
            raise
        else:
            self.usage.end()
            pod.note_status(reply.status)
        finally:
            self._deadline.cancel()
            health.give_ups.discard(self._give_up)

    def _on_body(self) -> None:
        self._deadline.cancel()

    def _time_out(self) -> None:
        seconds = self._gateway.settings.reply_timeout_s
        cause = f"nothing came in {seconds:g} s; see the setting `reply_timeout_s`"
        self._reply.fail(cause, LateReply)

    def _give_up(self) -> None:
        self._reply.fail("the pod is frozen")

    def _after_failure(self, name: str, error: HttpError) -> None:
        if self._reply.status:  # the client's connection now ends without a clean finish
            self._decision.error = "broke_off"
            warn(self._decision, f"pod {name}: a reply broke off ({error})")
            return
        if isinstance(error, NoReply):
            raise error
        is_late = isinstance(error, LateReply)
        cause = str(error) if is_late else f"a reply cannot be passed on ({error})"
        warn(self._decision, f"pod {name}: {cause}")
        raise ApiError(504 if is_late else 502, f"pod {name}: {cause}")

"""Compares the ids that were rendered here with a pod's, in tasks that no request waits for."""

import asyncio
import logging
from array import array
from typing import NamedTuple

from ..engines.client import PodError
from .agreement import Agreement, RequestShape
from .errors import RenderError
from .fields import Ids
from .remote import MAX_TEXT_BODY_BYTES, RemoteRenderer, RemoteResult, RenderRequest

log = logging.getLogger(__name__)

BUDGET_S = 10.0
MAX_COMPARISONS = 4  # each keeps a request's body in memory


class LocalResult(NamedTuple):
    """The token ids that local rendering gave one request."""

    request: RenderRequest
    shape: RequestShape
    ids: list[Ids]


class Comparer:
    def __init__(self, remote: RemoteRenderer, agreement: Agreement) -> None:
        self._remote = remote
        self._agreement = agreement
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, local: LocalResult, result: RemoteResult | None = None) -> bool:
        """Compare with `result`, or ask a pod. Return False if busy, or the body is too large."""
        if len(self._tasks) >= MAX_COMPARISONS or len(local.request.body.raw) > MAX_TEXT_BODY_BYTES:
            return False
        task = asyncio.create_task(self._compare(local, result))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return True

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _compare(self, local: LocalResult, result: RemoteResult | None) -> None:
        try:
            result = result or await self._remote.render(local.request, BUDGET_S)
            agreed = [array("I", prompt.tokens) for prompt in result.prompts] == local.ids
        except (PodError, RenderError):
            return
        except Exception as error:  # its text may quote the prompt
            log.warning("comparing a prompt with a pod's raised %s", type(error).__name__)
            return
        self._agreement.note_ids(local.shape, agreed)
        if not agreed and (count := self._agreement.ids["disagreed"]).bit_count() == 1:
            log.warning(
                "a prompt's ids differ from a pod's (%d so far), so pods render requests like it: "
                "%s; check `tokenizer` and `chat_template`",
                count,
                local.shape.describe(),
            )

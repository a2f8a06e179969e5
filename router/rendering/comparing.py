"""Compares the ids that were rendered here with a pod's, in tasks that no request waits for."""

import asyncio
import logging
from array import array
from typing import NamedTuple

from ..engines.client import PodError
from .agreement import Agreement, Shape
from .errors import RenderError
from .remote import MAX_PLAIN_BYTES, Answer, Question, RemoteRenderer
from .token_cache import Ids

log = logging.getLogger(__name__)

BUDGET_S = 10.0
AT_ONCE = 4  # each keeps a request's body in memory


class Local(NamedTuple):
    """What local rendering made of one request."""

    question: Question
    shape: Shape
    ids: list[Ids]


class Comparer:
    def __init__(self, asker: RemoteRenderer, agreement: Agreement) -> None:
        self._asker = asker
        self._agreement = agreement
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, local: Local, answer: Answer | None = None) -> bool:
        """With no `answer`, a pod is asked for one. False if there is no room for the request."""
        if len(self._tasks) >= AT_ONCE or len(local.question.body.raw) > MAX_PLAIN_BYTES:
            return False
        task = asyncio.create_task(self._compare(local, answer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return True

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _compare(self, local: Local, answer: Answer | None) -> None:
        try:
            answer = answer or await self._asker.ask(local.question, BUDGET_S)
            agreed = [array("I", prompt.tokens) for prompt in answer.prompts] == local.ids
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

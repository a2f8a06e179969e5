"""What is kept of a request while it is served."""

import time
from dataclasses import dataclass, field

from ..fleet.pod import Pod
from ..fleet.response_owners import Owner
from ..rendering.prompt import Api
from ..rendering.renderer import Rendering


@dataclass
class Job:
    body: bytes = b""
    model: str | None = None  # None if any pod will do
    api: Api | None = None  # None if it goes by load alone
    path: str = ""
    uses_engine: bool = True  # else the pod's HTTP server answers it alone
    is_preflight: bool = False
    context: int = 0  # the tokens that its prompt and reply may take, as far as they are known
    pods: frozenset[Pod] | None = None  # the only ones that take its key
    is_key_checked: bool = False
    refusing: set[Pod] | None = None  # those known to refuse it; None if it is the fleet's own key
    rendering: Rendering = field(default_factory=Rendering)
    guessed_tokens: int = 0
    reply_tokens: int | None = 0  # the most that it asks for; None if it sets no limit
    priority: int = 0
    streams: bool = False
    waits_for_token: bool = False  # its stream's opening events are kept from the client until then
    reports_hit: bool = False  # its reply's `cached_tokens` can be held against the prediction
    skips_cache: bool = False
    home: Owner | None = None  # the only pod that can serve it
    chosen_id: object = None  # for its response
    may_hand_over: bool = False  # there are prefill pods, and it is of a kind that they can take
    handed_over: bytes | None = None  # after their prefill: the body for a decode pod
    is_body_dropped: bool = False
    received_at: float = field(default_factory=time.monotonic)

    def drop_body(self) -> None:
        """Free its memory, and do without a retry."""
        self.body, self.handed_over, self.is_body_dropped = b"", None, True

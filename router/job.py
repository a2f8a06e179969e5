"""What is kept of a request while it is served."""

import time
from dataclasses import dataclass, field

from .homes import Home
from .rendering.prompt import Api
from .rendering.renderer import Rendering


@dataclass
class Job:
    body: bytes = b""
    model: str | None = None  # None if any pod will do
    api: Api | None = None  # None if it goes by load alone
    rendering: Rendering = field(default_factory=Rendering)
    guessed_tokens: int = 0
    priority: int = 0
    streams: bool = False
    reports_hit: bool = False  # its reply's `cached_tokens` can be held against the prediction
    skips_cache: bool = False
    home: Home | None = None  # the only pod that can serve it
    chosen_id: object = None  # for its response
    may_hand_over: bool = False  # there are prefill pods, and it is of a kind that they can take
    handed_over: bytes | None = None  # after their prefill: the body for a decode pod
    received_at: float = field(default_factory=time.monotonic)

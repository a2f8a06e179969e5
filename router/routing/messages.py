"""What `Router` is told and what it answers: plain data, with no live object and no callback."""

import itertools
from collections.abc import Sequence
from typing import Literal

import msgspec

from ...indexer import Prompt
from ..engines.failures import Failure
from ..engines.usage import Usage
from ..fleet.response_owners import Owner
from ..scheduling.costs import Cost
from ..telemetry.decisions import Reason

Stage = Literal["whole", "prefill", "decode"]  # the last two, with prefill/decode disaggregation


class RouteRequest(msgspec.Struct):
    """What choosing a pod needs to know of a request."""

    request_id: str = ""  # as in the log
    number: int = msgspec.field(default_factory=itertools.count().__next__)  # which is unique
    trace_id: str | None = None
    model: str | None = None  # None if any pod will do
    api: str | None = None  # None if it goes by load alone
    path: str = ""
    stage: Stage = "whole"
    prompts: Sequence[Prompt] = ()
    conversation: bytes | None = None
    guessed_tokens: int = 0  # stands for its length if it has no `prompts`
    may_be_longer: bool = False  # than that, since its body does not show all of its prompt
    reply_tokens: int | None = 0  # the most that it asks for; None if it sets no limit
    choices: int = 1  # replies to each prompt
    context: int = 0  # the tokens that its prompt and reply may take, as far as they are known
    priority: int = 0
    tenant: str = ""  # empty if the settings have no tenants
    weight: float = 1.0  # of that tenant, in the queue
    streams: bool = False
    uses_engine: bool = True  # else the pod's HTTP server answers it alone
    reports_hit: bool = False  # its reply's `cached_tokens` can be compared with the prediction
    skips_cache: bool = False
    may_pull: bool = False  # its route passes `kv_transfer_params` on to the engine
    owner: Owner | None = None  # of the stored response that it continues
    only_pods: frozenset[str] | None = None
    # Pods that refuse the client's key. None if it is the fleet's own, which none should refuse.
    refusing_pods: frozenset[str] | None = None


class Route(msgspec.Struct):
    """The pod that was chosen for one attempt at a request."""

    number: int  # of the request
    pod: str
    dp_rank: int
    rank_header: int | None
    url: str
    authorization: str | None  # kvfold's own header for that pod
    model: str
    reason: Reason
    prompt_tokens: int
    hit_tokens: int
    available_tokens: int  # the longest hit on any pod
    available_on: str | None  # if that is another pod
    cost: Cost
    queued_s: float
    omits_zero_hit: bool  # the pod's replies state `cached_tokens` only if there are some
    pull_from: str | None = None  # another node's tier, which has a longer hit
    seen_tokens: int | None = None  # that an earlier prompt had; only a first attempt is told
    settles_failures: bool = False  # a success here tells of earlier attempts, or is a prefill


class Outcome(msgspec.Struct):
    """How an attempt ended."""

    is_sound: bool = False  # no error status and no failure has been seen
    has_token: bool = False
    was_abandoned: bool = False  # by its client
    usage: Usage | None = None  # None unless the pod served it
    ttft_s: float | None = None


class Abort(msgspec.Struct):
    """The router's word that an attempt should end, so that another pod can be tried."""

    number: int
    failure: Failure
    is_optional: bool = False  # it holds only if the request can be sent again


class ReplicasStatus(msgspec.Struct):
    problem: str | None  # with Valkey
    others: int

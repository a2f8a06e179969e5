"""Whose turn it is, by start-time fair queueing. No I/O and no clock.

A tenant's *tag* is the work that it has had, over its weight, and the lowest tag goes first. No tag
is below the *virtual time*, which follows the tenants that wait, so an idle one banks no credit.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from . import constants
from .claim import Claim, Used

Turn = tuple[float, int]  # a tag, and the open requests that break a tie; the lowest goes first


@dataclass(eq=False, slots=True)
class _Account:
    tag: float = 0.0
    refund: float = 0.0  # work that is due back, and would have taken the tag below virtual time
    waiting: int = 0
    running: int = 0
    reply_tokens: float = constants.FIRST_REPLY_TOKENS  # a running mean


class FairShares:
    """One model's tenants. A claim is added, perhaps charged and settled, and then removed."""

    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self._waiting: set[_Account] = set()
        self._virtual_time = self._highest_tag = 0.0
        self._reply_tokens = self._reply_s = 0.0  # of recent replies, for their rate

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def waiting_of(self, tenant: str) -> int:
        return self._accounts[tenant].waiting

    def add(self, claim: Claim) -> None:
        if not (account := self._accounts.get(claim.tenant)):
            account = self._accounts[claim.tenant] = _Account()
        if not self._waiting:  # what a tenant had while nobody waited was at nobody's expense
            self._virtual_time = self._highest_tag
        account.waiting += 1
        self._waiting.add(account)

    def estimate(self, claim: Claim, cached_tokens: int) -> None:
        """Take its reply to be as long as its tenant's recent ones."""
        usual = self._accounts[claim.tenant].reply_tokens
        claim.cached_tokens, claim.reply_tokens = cached_tokens, _within_limit(claim, usual)
        output = claim.sequences * claim.reply_tokens
        claim.work = claim.work_for(claim.prompt_tokens, cached_tokens, output)

    def turns(self, claims: Iterable[Claim]) -> list[Turn]:
        """The turn of each, if every tenant's claims are charged in this order."""
        ahead: dict[_Account, float] = {}
        turns = []
        for claim in claims:
            account = self._accounts[claim.tenant]
            work = ahead.get(account, -account.refund)
            ahead[account] = work + claim.work
            tag = self._tag(account) + max(0.0, work) / claim.weight
            turns.append((tag, account.waiting + account.running))
        return turns

    def charge(self, claim: Claim, now: float) -> None:
        """It is sent, and pays its estimate."""
        account, claim.sent_at = self._accounts[claim.tenant], now
        # One that keeps being passed, as by priority, must not hold virtual time back for ever.
        least = self._tag(account) - constants.MAX_LEAD / claim.weight
        self._virtual_time = max(least, min(map(self._tag, self._waiting)))
        account.running += 1
        self._bill(account, claim.work, claim.weight)
        self._stop_waiting(account)

    def settle(self, claim: Claim, used: Used, now: float) -> None:
        """Replace the estimate by what it took."""
        assert claim.sent_at is not None
        account, took_s = self._accounts[claim.tenant], now - claim.sent_at
        prompt = claim.prompt_tokens if used.prompt_tokens is None else used.prompt_tokens
        cached = claim.cached_tokens if used.cached_tokens is None else used.cached_tokens
        output: float | None = used.output_tokens
        if output is None:
            by_time = took_s * self._reply_tokens / self._reply_s if self._reply_s else 0.0
            output = claim.sequences * max(claim.reply_tokens, _within_limit(claim, by_time))
        elif output and claim.max_reply_tokens != 0:
            self._note_reply(account, output / claim.sequences, took_s)
        self._bill(account, claim.work_for(prompt, cached, output) - claim.work, claim.weight)

    def remove(self, claim: Claim) -> None:
        account = self._accounts[claim.tenant]
        if claim.sent_at is None:
            self._stop_waiting(account)
        else:
            account.running -= 1

    def _tag(self, account: _Account) -> float:
        return max(account.tag, self._virtual_time)

    def _bill(self, account: _Account, work: float, weight: float) -> None:
        tag = self._tag(account) + (work - account.refund) / weight
        account.tag = max(tag, self._virtual_time)
        competes = account.waiting and len(self._waiting) > 1  # or it lost no turn by paying more
        account.refund = (account.tag - tag) * weight if competes else 0.0
        self._highest_tag = max(self._highest_tag, account.tag)

    def _stop_waiting(self, account: _Account) -> None:
        account.waiting -= 1
        if not account.waiting:
            account.refund = 0.0
            self._waiting.remove(account)

    def _note_reply(self, account: _Account, tokens: float, took_s: float) -> None:
        account.reply_tokens += (1 - constants.REPLY_MEMORY) * (tokens - account.reply_tokens)
        self._reply_tokens = constants.REPLY_MEMORY * self._reply_tokens + tokens
        self._reply_s = constants.REPLY_MEMORY * self._reply_s + took_s


def _within_limit(claim: Claim, tokens: float) -> float:
    return min(tokens, math.inf if claim.max_reply_tokens is None else claim.max_reply_tokens)

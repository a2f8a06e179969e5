"""The load on one target. No I/O and no clock; router/scheduling/constants.py has the constants.

Prefill is measured in *work*: tokens, each costing more the more tokens come before it.
"""

cimport cython
from libc.math cimport exp

from kvfold.cext.cost.prefixes cimport PrefixCounts, Prefixes, Prompts


def work(cached, length, attention_tokens):
    return work_of(cached, length, attention_tokens)


@cython.final
cdef class Prefill:
    """One request's, on one target."""


cdef class TargetLoad:
    def __init__(self, str name not None, dp_rank, model, cache, constants):
        self.name, self.dp_rank, self.model, self.cache = name, dp_rank, model, cache
        self.prefixes, self.prefills, self.last_assigned = PrefixCounts(), [], -1
        self.speed, self._timed_s = constants.FIRST_SPEED, constants.FIRST_TIMED_S
        self._constants, self.prompts, self._scale = constants, Prompts(), 1.0
        self._turnover_s = constants.TURNOVER_S
        self._overdue_factor, self._min_timed_s = constants.OVERDUE_FACTOR, constants.MIN_TIMED_S

    def __repr__(self):
        return f"Target({self.name!r}, {self.dp_rank})"

    @property
    def is_timed(self):
        """Whether `speed` has been measured."""
        return self._timed_at != 0

    def backlog(self, double now):
        """The prefill work that is left. It drains with time, as some pods never show progress."""
        return self.backlog_at(now)

    cdef double backlog_at(self, double now) noexcept:
        return max(0.0, self._backlog - self.speed * max(0.0, now - self._since))

    cdef double watched_backlog(self, double now) except -1:
        """The backlog whose end will be seen. Waiting for the rest could leave the pod idle."""
        cdef Prefill each
        cdef double watched = 0
        for each in self.prefills:
            watched += each.work if each.is_watched else 0
        return min(self.backlog_at(now), watched)

    cdef Totals totals(self, double now, double typical_tokens) noexcept:
        """The load from all sources. An external request counts as a typical one."""
        cdef Totals totals = Totals(
            self.backlog_at(now) + self._shared_backlog,
            self.in_flight + self.shared_requests,
            self.context_tokens + self._shared_context,
        )
        if now < self._read_until:
            totals.backlog += self._external_waiting * typical_tokens
            totals.requests += self._external
            totals.context += self._external * typical_tokens
        return totals

    cdef double missing_tokens(self, Prefixes prefixes, long length, double now) except -1:
        """The KV cache that a prompt needs beyond what is free, by a reading and changes since.

        A hit takes room too, unless a running request already has those blocks. Of several prompts
        only the first counts, as the engine starts each by itself.
        """
        length = prefixes.length or length
        if not self._capacity or now >= self._read_until:
            return 0.0
        if not (self.in_flight or self.shared_requests or self._external):
            return max(0.0, length - self._capacity)
        cdef double taken = self._scale * self.prompts.tokens + self._extra + self._reserve
        cdef double free = self._capacity - taken
        if self._scale * length <= free:
            return 0.0
        return max(0.0, self._scale * self.prompts.unshared(prefixes, length) - max(0.0, free))

    cpdef add_to_cache(self, double tokens, double now):
        self._new_tokens *= exp(min(0.0, self._new_at - now) / self._turnover_s)
        self._new_tokens, self._new_at = self._new_tokens + tokens, now

    cdef double turnover(self, double now, double more) noexcept:
        """The share of its cache that recent requests, and `more` tokens, replace; 0 if unknown."""
        if not self._capacity:
            return 0.0
        cdef double recent = self._new_tokens * exp(min(0.0, self._new_at - now) / self._turnover_s)
        return (recent + more) / self._capacity

    cdef double work_since_end(self, double now) noexcept:
        """The time for which no request has made room, in work; 0 if others' could have."""
        return self.speed * max(0.0, now - self._ended_at) if self._has_only_ours() else 0.0

    cdef bint _has_only_ours(self) noexcept:
        return self.in_flight and not (self.shared_requests or self._external)

    cdef bint must_make_room(self, Prefixes prefixes, double now) except -1:
        """Whether a prompt has to wait for one of our requests to end.

        Not if others send requests there too. They would take the room while it waits here.
        """
        if not (prefixes.length and self._has_only_ours()):
            return False
        return self.missing_tokens(prefixes, prefixes.length, now) > 0

    cpdef Prefill start(
        self, Prefixes prefixes, long tokens, double work, double now, bint is_watched
    ):
        if not self.in_flight:
            self._ended_at = now
        self.prompts.add(prefixes, (<Prefixes?>prefixes).length or tokens)
        self._extra += self._reserve
        self.in_flight += 1
        self.context_tokens += tokens
        self._peak = max(self._peak, self.in_flight + self.shared_requests)
        self._backlog, self._since = self.backlog_at(now) + work, now
        cdef Prefill prefill = Prefill.__new__(Prefill)
        prefill.work, prefill.started, prefill.is_watched = work, now, is_watched
        prefill.overdue_at = now + self._overdue_factor * self._backlog / self.speed
        self.prefills.append(prefill)
        return prefill

    cpdef advance(self, Prefill prefill, double left, double now, bint timed):
        """Some or all of a prefill is done. `timed` says that this happened just now."""
        if now - (<Prefill?>prefill).started >= self._min_timed_s and timed:
            past_s = self._constants.SPEED_MEMORY * self._timed_s
            self._timed_s = past_s + now - max(prefill.started, self._timed_at)
            self._timed_at = now
            self.speed = (self.speed * past_s + prefill.work - left) / self._timed_s
        prefill.work, prefill.started = left, now
        if not left:
            self.prefills.remove(prefill)
        cdef Prefill other
        cdef double rest = 0
        for other in self.prefills:
            rest += other.work if other.overdue_at > now else 0
        self._backlog, self._since = rest if timed else min(rest, self.backlog_at(now)), now

    cpdef end(self, Prefixes prefixes, long tokens, double now):
        self.prompts.remove(prefixes, (<Prefixes?>prefixes).length or tokens)
        self._extra -= self._extra / (self.in_flight + self.shared_requests + self._external)
        self._ended_at = now
        self.in_flight -= 1
        self.context_tokens -= tokens

    def share(self, long requests, double tokens, double backlog):
        """Replace the load that the other gateways have there."""
        self.shared_requests, self._shared_context, self._shared_backlog = requests, tokens, backlog
        self._peak = max(self._peak, self.in_flight + requests)

    def observe(self, load, double good_until):
        """Take a reading of /metrics. It may include our peak load since the last reading."""
        self._external = max(0, load.requests - self._peak)
        self._external_waiting = min(self._external, load.waiting)
        self._read_until = good_until
        self._peak = self.in_flight + self.shared_requests
        self._capacity = 0 if load.used_share is None else load.capacity_tokens or 0
        cdef double running = load.requests - load.waiting
        cdef double used = self._capacity * (load.used_share or 0)
        # Those of ours that it lacks, as when only a slow client keeps one open, lower the scale.
        cdef double begun = self.prompts.tokens * (running / load.requests if load.requests else 1)
        if begun > 0:
            self._scale = min(1.0, used / begun)
        self._extra = max(0.0, used - self._scale * self.prompts.tokens)
        self._reserve = min(self._extra / max(running, 1.0), self._constants.MAX_RESERVE)

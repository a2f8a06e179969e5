"""What the policy knows of one pod's load. No I/O and no clock.

Prefill is measured in *work*: tokens, each dearer the more tokens come before it.
"""

cimport cython
from libc.math cimport INFINITY

FIRST_SPEED = 40_000.0  # a fast GPU's, so an unknown pod holds little up
FIRST_TIMED_S = 0.003  # so little that one prefill outweighs it
SPEED_MEMORY = 0.99  # the weight that past prefills keep at each new one
MIN_TIMED_S = 0.05  # a quicker first token is mostly overhead, and says little of speed
OVERDUE = 2.0  # a prefill that takes this many times its estimate is stuck, or ended unseen


def work(cached, length):
    return work_of(cached, length)


@cython.final
cdef class Prefill:
    cdef readonly double work  # that is left
    cdef double started, overdue_at
    cdef bint is_watched  # a first token or KV events will show its end


@cython.final
cdef class Target:
    """Somewhere a request can go: a pod, or one of its data-parallel ranks."""

    def __cinit__(self, str name not None, dp_rank, model, cache=None, owner=None):
        self.name, self.dp_rank, self.model = name, dp_rank, model
        self.cache, self.owner = cache, owner
        self.prefixes, self.prefills, self.last_booking = {}, [], -1
        self.speed, self._timed_s = FIRST_SPEED, FIRST_TIMED_S

    def __repr__(self):
        return f"Target({self.name!r}, {self.dp_rank})"

    cpdef double backlog(self, double now) noexcept:
        """Prefill work that is left. It drains by the clock, as some pods never show progress."""
        return max(0.0, self._backlog - self.speed * max(0.0, now - self._since))

    def watched_backlog(self, double now):
        """Only this is waited for. The rest is a guess, which could leave the pod idle."""
        cdef Prefill each
        return min(self.backlog(now), sum([each.work for each in self.prefills if each.is_watched]))

    cpdef Burden burden(self, double now, double typical_tokens) noexcept:
        """Requests from elsewhere are taken to be typical."""
        cdef Burden burden = Burden(
            self.backlog(now) + self._shared_backlog,
            self.in_flight + self.shared_requests,
            self.context_tokens + self._shared_context,
        )
        if now < self._read_until:
            burden.backlog += self._foreign_waiting * typical_tokens
            burden.requests += self._foreign
            burden.context += self._foreign * typical_tokens
        return burden

    cdef double free_tokens(self, double now) noexcept:
        """Cache that running requests leave, by the last reading and by what changed since."""
        if not self._capacity or now >= self._read_until:
            return INFINITY
        if not (self.in_flight or self.shared_requests or self._foreign):
            return self._capacity
        return min(max(0.0, self._free_beside_ours - self.context_tokens), self._capacity)

    def start(self, long tokens, double work, double now, *, is_watched):
        self.in_flight += 1
        self.context_tokens += tokens
        self._peak = max(self._peak, self.in_flight + self.shared_requests)
        self._backlog, self._since = self.backlog(now) + work, now
        cdef Prefill prefill = Prefill()
        prefill.work, prefill.started, prefill.is_watched = work, now, is_watched
        prefill.overdue_at = now + OVERDUE * self._backlog / self.speed
        self.prefills.append(prefill)
        return prefill

    def advance(self, Prefill prefill not None, double left, double now, *, bint timed):
        """Some or all of a prefill is done. `timed` says that this happened just now."""
        if timed and now - prefill.started >= MIN_TIMED_S:
            past_s = SPEED_MEMORY * self._timed_s
            self._timed_s = past_s + now - max(prefill.started, self._timed_at)
            self._timed_at = now
            self.speed = (self.speed * past_s + prefill.work - left) / self._timed_s
        prefill.work, prefill.started = left, now
        if not left:
            self.prefills.remove(prefill)
        cdef Prefill other
        cdef double rest = sum([other.work for other in self.prefills if other.overdue_at > now])
        self._backlog, self._since = rest if timed else min(rest, self.backlog(now)), now

    def end(self, long tokens):
        self.in_flight -= 1
        self.context_tokens -= tokens

    def share(self, long requests, double tokens, double backlog):
        """The other gateways' load, in place of what they said before."""
        self.shared_requests, self._shared_context, self._shared_backlog = requests, tokens, backlog
        self._peak = max(self._peak, self.in_flight + requests)

    def observe(self, load, double good_until):
        """The reading was taken some time since the last, so our most since then may be in it."""
        self._foreign = max(0, load.requests - self._peak)
        self._foreign_waiting = min(self._foreign, load.waiting)
        self._read_until = good_until
        self._capacity = load.capacity_tokens or 0
        self._free_beside_ours = self._capacity * (1 - (load.used_share or 0)) + self.context_tokens
        self._peak = self.in_flight + self.shared_requests

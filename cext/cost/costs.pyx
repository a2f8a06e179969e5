"""One request's cost on each target, in units of prefill work. docs/routing.md explains each term.

A cached token is free in proportion to its medium's weight.
"""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport INFINITY, floor

from kvfold.cext.cost.prefixes cimport Prefixes
from kvfold.cext.cost.target cimport Burden, Target, work_of

RECOMPUTE_WEIGHT = 6.0  # a recomputed prefix also takes cache space, and delays later requests
MIN_LOSS = 0.08  # of the hit: a chat with little history of its own still stays where it is
STALL_WEIGHT = 0.05  # what a prefill costs each request that it stalls
DECODE_WEIGHT = 0.04  # what a token of context costs the others in its batch
MEMORY_WEIGHT = 1.0  # a token that does not fit waits for some reply to end


cdef struct Price:
    double cached, backlog, prefill, recompute, sharing, memory, total


def models_of(targets):
    cdef Target target
    return {target.model for target in targets}


def by_cache(list hits not None, add):
    """Each pod's hits, joined by `add`; and the tokens of the longest one."""
    cdef dict joined = {}
    cdef long longest = 0
    for hit in hits:
        cache, longest = hit.pod, max(longest, <long>hit.hit_tokens)
        if joined.setdefault(cache, hit) is not hit:
            joined[cache] = add(joined[cache], hit)
    return joined, longest


@cython.final
cdef class Costs:
    """`settle` comes before any question about cost. A place is an index into `targets`."""

    cdef readonly tuple targets
    cdef readonly double least_prefill
    cdef readonly bint lacks_events  # some target does
    cdef Price *_at
    cdef double _most_cached

    def __cinit__(self, targets, Prefixes prefixes not None, dict hits not None):
        """`hits` are by cache. What requests in flight are about to cache counts if it is more."""
        cdef Target target
        cdef Py_ssize_t i
        self.targets = tuple(targets)
        self._at = <Price *>PyMem_Calloc(len(self.targets) + 1, sizeof(Price))
        if not self._at:
            raise MemoryError
        for i in range(len(self.targets)):
            target = <Target?>self.targets[i]
            self.lacks_events |= target.cache is None
            hit = hits.get(target.cache)
            self._cache(i, prefixes.shared(target.prefixes, 1, 0 if hit is None else hit.score))

    def __dealloc__(self):
        PyMem_Free(self._at)

    cdef void _cache(self, Py_ssize_t place, double tokens) noexcept:
        self._at[place].cached = tokens
        self._most_cached = max(self._most_cached, tokens)

    def assume_cached(self, Target target, double tokens):
        self._cache(self.targets.index(target), tokens)

    def count_holders(self, double hit):
        """Of more than half of it."""
        cdef Py_ssize_t i, count = 0
        for i in range(len(self.targets)):
            count += 2 * self._at[i].cached > hit
        return count

    def settle(self, double length, double hot, double discount, double typical, double now):
        """The first `hot` tokens are worth copying, at that `discount`."""
        cdef double recompute_weight = RECOMPUTE_WEIGHT, least_loss = MIN_LOSS * self._most_cached
        cdef double stall = STALL_WEIGHT, decode = DECODE_WEIGHT, memory = MEMORY_WEIGHT
        cdef double beyond_hot = work_of(hot, length), own, copying, lost
        cdef Py_ssize_t i
        cdef Target target
        cdef Burden burden
        cdef Price *at
        self.least_prefill = work_of(self._most_cached, length)
        for i in range(len(self.targets)):
            target, at = <Target>self.targets[i], &self._at[i]
            burden = target.burden(now, typical)
            at.backlog, at.prefill = burden.backlog, work_of(at.cached, length)
            own = min(at.prefill, beyond_hot)
            copying = discount * (at.prefill - own)
            lost = max(0.0, own - self.least_prefill)
            if lost and at.cached >= hot:
                lost = max(lost, least_loss)
            at.recompute = recompute_weight * lost - copying
            at.sharing = stall * (at.prefill - copying) * burden.requests + decode * burden.context
            at.memory = memory * max(0.0, length - at.cached - target.free_tokens(now))
            at.total = at.backlog + at.prefill + at.recompute + at.sharing + at.memory

    def terms(self, size_t place):
        if place >= <size_t>len(self.targets):
            raise IndexError(place)
        cdef Price *at = &self._at[place]
        return at.backlog, at.prefill, at.recompute, at.sharing, at.memory

    def cheapest(self, dict planned not None):
        """With the work that is `planned` for some. Ties go to the longest without a request."""
        cdef Py_ssize_t i, best = 0
        cdef double total, least = INFINITY
        cdef long turn, first_turn = 0
        for i in range(len(self.targets)):
            total, turn = self._at[i].total, (<Target>self.targets[i]).last_booking
            if planned:
                total += planned.get(self.targets[i], 0.0)
            if total < least or (total == least and turn < first_turn):
                best, least, first_turn = i, total, turn
        return best

    cdef _first(self, is_usable):
        """The first usable place in the order of `ranked`, or None."""
        cdef Py_ssize_t i, best = -1
        for i in range(len(self.targets)):
            if (best < 0 or self._is_before(i, best)) and is_usable(self.targets[i]):
                best = i
        return None if best < 0 else best

    def listing(self, dict hits not None, is_usable):
        """For a score's reply: the best usable place, all places to list, and their entries."""
        cdef Target target
        best, entries = self._first(is_usable), []
        places = [] if best is None else [best]
        places += [place for place in self.ranked(hits) if place != best]
        for place in places:
            target = <Target>self.targets[place]
            hit = hits.get(target.cache)
            score = 0.0 if hit is None else hit.score
            entries.append({
                "pod": target.name,
                "dp_rank": target.dp_rank,
                "hit_tokens": 0 if hit is None else hit.hit_tokens,
                "by_medium": {} if hit is None else hit.by_medium,
                "score": score if floor(score) == <double>score else round(score, 6),
            })
        return best, places, entries

    def ranked(self, dict caches=None):
        """The places, or those of some caches: cheapest first, and ties by name."""
        cdef Py_ssize_t i
        cdef Target target
        keyed = []
        for i in range(len(self.targets)):
            target = <Target>self.targets[i]
            if caches is None or target.cache in caches:
                keyed.append((self._at[i].total, target.name, target.dp_rank, i))
        return [key[-1] for key in sorted(keyed)]

    cdef bint _is_before(self, Py_ssize_t one, Py_ssize_t other) except -1:
        if self._at[one].total != self._at[other].total:
            return self._at[one].total < self._at[other].total
        cdef Target a = <Target>self.targets[one], b = <Target>self.targets[other]
        return a.dp_rank < b.dp_rank if a.name == b.name else a.name < b.name

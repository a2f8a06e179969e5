# One request's cost on each target, in units of prefill work. docs/routing.md has the terms.


cdef struct Terms:
    double cached, loading, load_start, load_end
    long turnover  # in steps
    bint has_hit
    bint is_timed  # the loading comes from measured rates
    double backlog, prefill, recompute, sharing, memory, total


cdef _as_cost(const Terms *at):
    return tuple.__new__(Cost, (at.backlog, at.prefill, at.recompute, at.sharing, at.memory))


@cython.final
cdef class Costs:
    """A place is an index into `targets`."""

    cdef readonly tuple targets
    cdef bint lacks_events  # some target does
    cdef Prefixes _prefixes
    cdef Terms *_at
    cdef double _most_cached

    def __cinit__(self, targets, Prefixes prefixes not None, dict hits not None, dict timed):
        """`hits` are by cache, and a `TimedHit` in `timed`, by target, takes the place of one.

        What requests in flight are about to cache counts if it is more.
        """
        cdef TargetLoad target
        cdef Py_ssize_t i
        cdef long tokens
        self.targets, self._prefixes = tuple(targets), prefixes
        self._at = <Terms *>PyMem_Calloc(len(self.targets) + 1, sizeof(Terms))
        if not self._at:
            raise MemoryError
        for i in range(len(self.targets)):
            target = <TargetLoad?>self.targets[i]
            self.lacks_events |= target.cache is None
            hit = hits.get(target.cache)
            tokens, self._at[i].has_hit = 0 if hit is None else hit.hit_tokens, hit is not None
            if timed and target in timed:
                self._cache_with_timed_load(i, target, timed[target])
            elif hit is None or <double>hit.score >= tokens:
                self._cache(i, prefixes.shared(target.prefixes, 1, tokens))
            else:
                self._cache_with_load(i, target, hit)

    def __dealloc__(self):
        PyMem_Free(self._at)

    cdef void _cache(self, Py_ssize_t place, double tokens) noexcept:
        self._at[place].cached = tokens
        self._most_cached = max(self._most_cached, tokens)

    cdef _cache_with_load(self, Py_ssize_t place, TargetLoad target, hit):
        """A token on a medium of weight w takes 1 - w work to load, wherever it is in the prompt.

        Only as w nears 0 does it count as not cached, and so cost its attention too.
        """
        cdef double tokens = hit.hit_tokens, loss = tokens - hit.score
        cdef double slower = max(loss, tokens - hit.by_medium.get("GPU", 0))
        cdef double uncached = loss * (loss / slower) ** 3
        cdef double coming = self._prefixes.shared(target.prefixes, 1, tokens - slower)
        self._cache(place, max(coming, tokens - uncached))
        self._at[place].load_start, self._at[place].load_end = coming, tokens
        self._at[place].loading = (loss - uncached) * max(0.0, tokens - coming) / slower

    cdef _cache_with_timed_load(self, Py_ssize_t place, TargetLoad target, hit):
        cdef double tokens = hit.hit_tokens, slower = tokens - hit.gpu_tokens
        cdef double coming = self._prefixes.shared(target.prefixes, 1, hit.gpu_tokens)
        self._cache(place, max(coming, tokens))
        if tokens > coming:
            self._at[place].load_start, self._at[place].load_end = coming, tokens
            self._at[place].loading = hit.work * (tokens - coming) / slower
            self._at[place].is_timed = True

    cdef assume_cached(self, TargetLoad target, double tokens):
        self._cache(self.targets.index(target), tokens)

    cdef long count_caching(self, double hit) except -1:
        """How many targets have more than half of that hit."""
        cdef Py_ssize_t i, count = 0
        for i in range(len(self.targets)):
            count += 2 * self._at[i].cached > hit
        return count

    cdef double turnover_gap(self, double hit, double now) except? -1:
        """By how much the turnover of all those exceeds another's, even with a copy of the hit."""
        cdef Py_ssize_t i
        cdef TargetLoad target
        cdef double caching = INFINITY, other = INFINITY
        for i in range(len(self.targets)):
            target = <TargetLoad>self.targets[i]
            if 2 * self._at[i].cached > hit:
                caching = min(caching, target.turnover(now, 0))
            elif target._capacity:
                other = min(other, target.turnover(now, hit))
        return caching - other if max(caching, other) < INFINITY else 0.0

    cdef compute(
        self, const Constants *constants, double length, double hot, double discount,
        double typical, double now,
    ):
        """Fill in the terms. Copying the first `hot` tokens to another pod gets the `discount`."""
        cdef double recompute_weight = constants.RECOMPUTE_WEIGHT
        cdef double min_loss = constants.MIN_LOSS * self._most_cached
        cdef double stall = constants.STALL_WEIGHT, decode = constants.DECODE_WEIGHT
        cdef double short_backlog = constants.SHORT_BACKLOG, least_load = constants.MIN_LOAD_WORK
        cdef double turnover_step = constants.TURNOVER_STEP
        cdef bint is_short = length <= constants.SHORT_PROMPT
        cdef double attention = constants.ATTENTION_TOKENS
        cdef double beyond_hot = work_of(hot, length, attention), own, copying, lost
        cdef double least = work_of(self._most_cached, length, attention), hot_share
        cdef Py_ssize_t i
        cdef TargetLoad target
        cdef Totals load
        cdef Terms *at
        for i in range(len(self.targets)):
            target, at = <TargetLoad>self.targets[i], &self._at[i]
            load = target.totals(now, typical)
            at.turnover = <long>(target.turnover(now, 0) / turnover_step) if is_short else 0
            at.backlog, at.prefill = load.backlog, work_of(at.cached, length, attention)
            own = min(at.prefill, beyond_hot)
            copying = discount * (at.prefill - own)
            lost = max(0.0, own - least)
            if lost and at.cached >= hot and at.load_end < self._most_cached:
                lost = max(lost, min_loss)
            if at.loading or at.is_timed:
                hot_share = min(1.0, max(0.0, hot - at.load_start) / (at.load_end - at.load_start))
                if at.is_timed:
                    at.loading = max(at.loading, least_load * (at.load_end - at.load_start))
                at.prefill += at.loading
                copying += discount * hot_share * at.loading
                lost += (1 - hot_share) * at.loading
            at.recompute = recompute_weight * lost - copying
            at.sharing = stall * (at.prefill - copying) * load.requests + decode * load.context
            at.sharing += max(0.0, load.backlog - short_backlog)
            at.total = at.backlog + at.prefill + at.recompute + at.sharing

    cdef add_memory(self, const Constants *constants, long length, double now):
        """After `compute`, add the wait on each target that has no room for the prompt.

        None waits less than the target that was the cheapest, so that is left only for room.
        """
        cdef Py_ssize_t i
        cdef TargetLoad target
        cdef double missing, wait, least_wait = -1
        for i in range(len(self.targets)):
            target = <TargetLoad>self.targets[i]
            missing = target.missing_tokens(self._prefixes, length, now)
            if missing:
                if least_wait < 0:
                    least_wait = (<TargetLoad>self.targets[self.cheapest(None)]).work_since_end(now)
                wait = constants.FULL_WEIGHT * max(least_wait, target.work_since_end(now))
                self._at[i].memory = missing + wait
                self._at[i].total += missing + wait

    def terms(self, size_t place):
        if place >= <size_t>len(self.targets):
            raise IndexError(place)
        return _as_cost(&self._at[place])

    cpdef Py_ssize_t cheapest(self, dict planned=None) except -1:
        """The cheapest place, counting `planned` work.

        Ties go to the lowest turnover, and then to the least recently used.
        """
        cdef Py_ssize_t i, best = 0
        cdef double total, least = INFINITY
        cdef long turn, first_turn = 0
        cdef bint is_better
        for i in range(len(self.targets)):
            total, turn = self._at[i].total, (<TargetLoad>self.targets[i]).last_assigned
            if planned:
                total += planned.get(self.targets[i], 0.0)
            if total == least and self._at[i].turnover != self._at[best].turnover:
                is_better = self._at[i].turnover < self._at[best].turnover
            else:
                is_better = total < least or (total == least and turn < first_turn)
            if is_better:
                best, least, first_turn = i, total, turn
        return best

    def best(self, usable):
        """The first place in the order of `ranked` whose target is in `usable`, or None."""
        cdef Py_ssize_t i, best = -1
        for i in range(len(self.targets)):
            if (best < 0 or self._is_before(i, best)) and self.targets[i] in usable:
                best = i
        return None if best < 0 else best

    def ranked(self, *, bint only_hits=False):
        """The places, or only those with a hit: cheapest first, and ties by name."""
        cdef Py_ssize_t i
        cdef TargetLoad target
        keyed = []
        for i in range(len(self.targets)):
            target = <TargetLoad>self.targets[i]
            if self._at[i].has_hit or not only_hits:
                keyed.append((self._at[i].total, target.name, target.dp_rank, i))
        return [key[-1] for key in sorted(keyed)]

    cdef bint _is_before(self, Py_ssize_t one, Py_ssize_t other) except -1:
        if self._at[one].total != self._at[other].total:
            return self._at[one].total < self._at[other].total
        cdef TargetLoad a = <TargetLoad>self.targets[one], b = <TargetLoad>self.targets[other]
        return a.dp_rank < b.dp_rank if a.name == b.name else a.name < b.name

"""The sums that every finished request adds to, for the metrics and the dashboard."""

cimport cython
from cpython cimport array

import array


cdef struct Classes:
    double hit, first_sight, elsewhere, evicted


cdef Classes _classify(decision, double prompt, double hit, double seen) except *:
    """Divide a prompt by the lengths of three prefixes. Whatever a pod had was seen before."""
    cdef double cached = max(hit, <double>decision.available_tokens if decision.available_on else 0)
    seen = max(seen, cached)
    if seen > prompt:  # the engine's prompt was not ours
        hit, cached, seen = min(hit, prompt), min(cached, prompt), prompt
    return Classes(hit, prompt - seen, cached - hit, seen - cached)


def token_classes(decision):
    """Return a `Decision`'s tokens in the order of `TokenClasses`. It must have `seen_tokens`."""
    delivered = decision.delivered_tokens
    hit = decision.predicted_tokens if delivered is None else delivered
    cdef Classes found = _classify(decision, decision.prompt_tokens, hit, decision.seen_tokens)
    return int(found.hit), int(found.first_sight), int(found.elsewhere), int(found.evicted)


cdef struct Totals:  # docs/api.md has the fields; as doubles, no pod's counts can overflow them
    double requests, prompt_tokens, available_tokens, predicted_tokens
    double reported_tokens, delivered_tokens  # of the prompts whose hit the engine reported
    double classified_requests, unreported_requests, hypothetical_requests
    double hit_tokens, first_sight_tokens, elsewhere_tokens, evicted_tokens
    double unclassified_reported_tokens, unclassified_delivered_tokens
    double timed_requests, ttft_sum_s, ttft_max_s


@cython.final
cdef class Served:
    """Sums over served requests."""

    cdef Totals sums

    def add(self, decision):
        cdef Totals *sums = &self.sums
        cdef double prompt = decision.prompt_tokens, hit = decision.predicted_tokens
        cdef Classes classes
        delivered, seen, ttft_s = decision.delivered_tokens, decision.seen_tokens, decision.ttft_s
        sums.requests += 1
        sums.prompt_tokens += prompt
        sums.available_tokens += <double>decision.available_tokens
        sums.predicted_tokens += hit
        if delivered is not None:
            hit = delivered
            sums.reported_tokens += prompt
            sums.delivered_tokens += hit
        if seen is not None:
            classes = _classify(decision, prompt, hit, seen)
            sums.classified_requests += 1
            sums.unreported_requests += delivered is None
            sums.hypothetical_requests += <bint>decision.hypothetical
            sums.hit_tokens += classes.hit
            sums.first_sight_tokens += classes.first_sight
            sums.elsewhere_tokens += classes.elsewhere
            sums.evicted_tokens += classes.evicted
        elif delivered is not None:
            sums.unclassified_reported_tokens += prompt
            sums.unclassified_delivered_tokens += hit
        if ttft_s is not None:
            sums.timed_requests += 1
            sums.ttft_sum_s += <double>ttft_s
            sums.ttft_max_s = max(sums.ttft_max_s, <double>ttft_s)

    def __add__(self, Served other not None):
        cdef dict ours = self.sums, theirs = other.sums
        cdef Served both = Served()
        both.sums = {name: ours[name] + theirs[name] for name in ours}
        both.sums.ttft_max_s = max(self.sums.ttft_max_s, other.sums.ttft_max_s)
        return both

    def as_dict(self):
        cdef dict sums = self.sums
        return {name: value if name.endswith("_s") else int(value) for name, value in sums.items()}


@cython.final
cdef class Histogram:
    """Counts each value under the first bound that it does not exceed, or after the last."""

    cdef array.array _bounds, _counts
    cdef readonly double sum

    def __cinit__(self, bounds):
        self._bounds = array.array("d", bounds)
        self._counts = array.array("Q", [0]) * (len(self._bounds) + 1)

    def observe(self, double value):
        cdef Py_ssize_t place = 0, last = len(self._bounds)
        while place < last and value > self._bounds.data.as_doubles[place]:
            place += 1
        self._counts.data.as_ulonglongs[place] += 1
        self.sum += value

    def counts(self):
        return list(self._counts)

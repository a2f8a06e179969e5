cimport cython

from kvfold.cext.cost.prefixes cimport PrefixCounts, Prefixes, Prompts


cdef struct Totals:
    double backlog, requests, context


cdef inline double work_of(double cached, double length, double attention_tokens) noexcept:
    return (length - cached) * (1 + (cached + length) / attention_tokens)


@cython.final
cdef class Prefill:
    cdef readonly double work  # that is left
    cdef double started, overdue_at
    cdef bint is_watched  # a first token or KV events will show its end


cdef class TargetLoad:
    cdef readonly str name
    cdef readonly long dp_rank
    cdef public str model
    cdef public object cache
    cdef public object tier  # what it has measured of its cache tier, or None
    cdef readonly long in_flight
    cdef readonly long context_tokens  # in the prompts of those requests
    cdef readonly PrefixCounts prefixes  # that they add to the cache
    cdef readonly list prefills
    cdef public long last_assigned
    cdef readonly double speed  # work a second
    cdef readonly long shared_requests  # that other gateways say they have there
    cdef object _constants
    cdef double _overdue_factor, _min_timed_s
    cdef double _shared_context, _shared_backlog
    cdef long _external, _external_waiting  # requests that no gateway of ours sent
    cdef double _read_until, _capacity
    cdef readonly Prompts prompts  # of `in_flight`
    cdef double _scale  # cache that a token of those takes; under 1 with a sliding window
    cdef double _extra, _reserve  # cache that the rest takes, and what a new request adds to that
    cdef double _ended_at  # of the last request, or the start of the first since it was idle
    cdef double _timed_s, _timed_at  # the busy time behind `speed`, and its end
    cdef double _backlog, _since
    cdef double _new_tokens, _new_at, _turnover_s  # that recent requests added to its cache
    cdef long _peak  # of `in_flight` and `shared_requests`, since the last reading

    cdef double backlog_at(self, double now) noexcept
    cdef double watched_backlog(self, double now) except -1
    cdef Totals totals(self, double now, double typical_tokens) noexcept
    cdef double missing_tokens(self, Prefixes prefixes, long length, double now) except -1
    cdef double turnover(self, double now, double more) noexcept
    cdef double work_since_end(self, double now) noexcept
    cdef bint _has_only_ours(self) noexcept
    cdef bint must_make_room(self, Prefixes prefixes, double now) except -1
    cpdef add_to_cache(self, double tokens, double now)
    cpdef Prefill start(
        self, Prefixes prefixes, long tokens, double work, double now, bint is_watched
    )
    cpdef advance(self, Prefill prefill, double left, double now, bint timed)
    cpdef end(self, Prefixes prefixes, long tokens, double now)

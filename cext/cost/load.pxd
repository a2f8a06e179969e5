cdef struct Totals:
    double backlog, requests, context


cdef inline double work_of(double cached, double length, double attention_tokens) noexcept:
    return (length - cached) * (1 + (cached + length) / attention_tokens)


cdef class TargetLoad:
    cdef readonly str name
    cdef readonly long dp_rank
    cdef public str model
    cdef public object cache
    cdef readonly long in_flight
    cdef readonly long context_tokens  # in the prompts of those requests
    cdef readonly dict prefixes  # that they add to the cache, counted
    cdef readonly list prefills
    cdef public long last_assigned
    cdef readonly double speed  # work a second
    cdef readonly long shared_requests  # that other gateways say they have there
    cdef object _constants
    cdef double _shared_context, _shared_backlog
    cdef long _external, _external_waiting  # requests that no gateway of ours sent
    cdef double _read_until, _capacity, _free_beside_ours
    cdef double _timed_s, _timed_at  # the busy time behind `speed`, and its end
    cdef double _backlog, _since
    cdef long _peak  # of `in_flight` and `shared_requests`, since the last reading

    cdef double backlog_at(self, double now) noexcept
    cdef Totals totals(self, double now, double typical_tokens) noexcept
    cdef double free_tokens(self, double now) noexcept

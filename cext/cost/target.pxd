cimport cython

cdef enum:
    ATTENTION_TOKENS = 50_000  # a whole prompt of this length costs twice as much a token


cdef struct Burden:
    double backlog, requests, context


cdef inline double work_of(double cached, double length) noexcept:
    return (length - cached) * (1 + (cached + length) / <double>ATTENTION_TOKENS)


@cython.final
cdef class Target:
    cdef readonly str name
    cdef readonly long dp_rank
    cdef public str model
    cdef public object cache
    cdef readonly object owner  # for the caller's use
    cdef readonly long in_flight
    cdef readonly long context_tokens  # in the prompts of those requests
    cdef readonly dict prefixes  # that they add to the cache, counted
    cdef readonly list prefills
    cdef public long last_booking
    cdef readonly double speed  # work a second
    cdef readonly long shared_requests  # that other gateways say they have there
    cdef double _shared_context, _shared_backlog
    cdef long _foreign, _foreign_waiting  # requests that came from elsewhere
    cdef double _read_until, _capacity, _free_beside_ours
    cdef double _timed_s, _timed_at  # the busy time behind `speed`, and its end
    cdef double _backlog, _since
    cdef long _peak  # of `in_flight` and `shared_requests`, since the last reading

    cpdef double backlog(self, double now) noexcept
    cpdef Burden burden(self, double now, double typical_tokens) noexcept
    cdef double free_tokens(self, double now) noexcept

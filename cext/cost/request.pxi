# What the scheduler keeps of one request.


cdef class QueuedRequest(Lookup):
    """One request, from `submit` to `finish`. A lower `priority` goes first."""

    cdef readonly object targets, priority
    cdef public bint streams, may_wait
    cdef public object claim  # set before `submit`
    cdef readonly Candidate assigned
    cdef readonly long gpu_hit  # tokens, on that target when it was assigned
    cdef readonly Prefill prefill  # until it has ended
    cdef public double queued_s  # kept by whoever waits for it
    cdef bint _is_open  # from `submit` to `finish`
    cdef bint _declines_hit  # its target has tokens in a tier, and will compute them

    # While it is queued.
    cdef readonly double due_at
    cdef public double recost_at
    cdef readonly tuple order, overload_order
    cdef readonly long target_count
    cdef Candidate _plan
    cdef double _deadline, _step_work
    cdef double _lead  # work before its turn at which it is sent
    cdef bint _minds_memory
    cdef object __weakref__

    def __init__(
        self,
        prompts,
        targets,
        long guessed_tokens=0,
        bytes conversation=None,
        priority=0,
        bint streams=False,
        bint may_wait=True,
    ):
        self._take(prompts, guessed_tokens, conversation)
        self.targets, self.priority = targets, priority
        self.streams, self.may_wait = streams, may_wait

    @property
    def is_prefilling(self):
        return self.prefill is not None

    def cached_so_far(self, find_hits):
        """The tokens that its target has by now. A hit that it declines is no sign of progress."""
        cdef TargetLoad target = (<Candidate?>self.assigned).target
        self.update(find_hits, [target])
        if self._declines_hit:
            return max(self.assigned.hit_tokens, self.gpu_hit_tokens(target))
        return self.hit_tokens(target)

    cpdef bint may_go(self, dict planned, double now) except -1:
        """`planned` is the work that is queued ahead of it, for each target."""
        if self._plan is None or now >= self._deadline:
            return True
        cdef TargetLoad target = <TargetLoad?>self._plan.target
        if planned and target in planned:
            return False
        cdef double backlog = target.watched_backlog(now) - self._lead
        if backlog > 0 and backlog + self._plan.at.prefill > self._step_work:
            return False
        if self.claim is not None:
            return (<object>target).room.fits(self.claim, now)
        return not (self._minds_memory and target.must_make_room(self.prefixes, now))

    def add_to(self, dict planned not None):
        if self._plan is not None:
            work = self._plan.at.prefill if self.claim is None else self.claim.work
            planned[self._plan.target] = planned.get(self._plan.target, 0.0) + work

    cpdef advance(self, double left, double now, bint timed):
        """Only so much of its prefill is left. `timed` says that it has just got there."""
        if self.prefill is not None:
            self.assigned.target.advance(self.prefill, left, now, timed)
            if not left:
                self.prefill = None

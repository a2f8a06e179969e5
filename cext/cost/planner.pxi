# Chooses a request's target, and books its load there. docs/routing.md has the reasons.

cdef long assignments = 0  # of all models, as a request with no model may use any target


cdef class Planner:
    """The base of `Scheduler`, which gives it the methods for tiers, affinity and tenants."""

    cdef readonly dict queue
    cdef readonly PrefixCounts unfinished  # requests, queued ones too
    cdef readonly object find_hits, shares
    cdef public double max_wait_s
    cdef public dict planned  # work by target: by the last dispatch, and by arrivals since
    cdef object _remember
    cdef Constants _constants
    cdef Branches _branches
    cdef double _typical_tokens

    def __init__(self, constants, find_hits, shares, remember):
        """`remember` is told each conversation's target."""
        self._constants = vars(constants)
        self.find_hits, self.shares, self._remember = find_hits, shares, remember
        self.queue, self.planned, self.unfinished = {}, {}, PrefixCounts()
        self._branches = Branches(self._constants.RECENT_PROMPTS)
        self._typical_tokens = self._constants.FIRST_TYPICAL_TOKENS

    def score(self, Lookup lookup not None, targets, double now=0):
        """The request's cost on each target. Nothing is assigned."""
        return self._score(lookup, tuple(targets), now)

    def admit(self, QueuedRequest request not None, double now):
        """Open the request, and return whether it is released at once."""
        self._check(request)
        request._is_open = True
        request.due_at = request._deadline = now + self.max_wait_s if request.may_wait else now
        if request.claim is not None:
            self.shares.add(request.claim)
            if request._deadline > now:  # or a flood would end up in the engines' own queues
                request._deadline = INFINITY
        request.prefixes.add_to(self.unfinished)
        if len(self.queue) > self._constants.LONG_QUEUE:
            return self._plan(request, self.planned, now, False)
        return self._plan(request, None, now, len(self.queue) > 0)

    def plan(self, QueuedRequest request not None, dict planned, double now):
        """Plan a queued request on its cheapest target, and return whether it is released."""
        return self._plan(request, planned, now, False)

    def first_token(self, QueuedRequest request not None, double now):
        request.advance(0, now, request.streams)
        if request.claim is not None and request.assigned is not None:
            (<object>request.assigned.target).room.first_token(request.claim)

    def finish(self, QueuedRequest request not None, double now):
        if not request._is_open:
            return
        request._is_open = False
        if self.queue:
            self.queue.pop(request, None)
        request.prefixes.remove_from(self.unfinished)
        cdef Candidate chosen = request.assigned
        if chosen is not None:
            request.advance(0, now, False)
            request.prefixes.remove_from(chosen.target.prefixes, request.gpu_hit)
            chosen.target.end(request.prefixes, request.prompt_tokens, now)
        if request.claim is not None:
            self.shares.remove(request.claim)
            if chosen is not None:
                (<object>chosen.target).room.remove(request.claim)

    def is_overloaded(self, long target_count):
        return self._is_overloaded(target_count)

    cdef bint _is_overloaded(self, long target_count) except -1:
        return len(self.queue) >= self._constants.OVERLOAD_QUEUE * target_count

    cdef _check(self, Lookup lookup):
        if lookup.prefixes is None or self._branches is None:
            raise ValueError("`__init__` has not been called")

    cdef Costs _score(self, Lookup lookup, tuple targets, double now):
        cdef Constants *constants = &self._constants
        self._check(lookup)
        lookup.update(self.find_hits, targets)
        if lookup.longest_hit and _any_has_tier(targets):
            self._time_loads(lookup, targets)
        cdef Costs costs = Costs.__new__(Costs, targets, lookup.prefixes, lookup.hits, lookup.timed)
        if lookup.conversation is not None and (costs.lacks_events or not lookup.prompts):
            if (sticky := self._sticky_target(lookup, targets)) is not None:
                costs.assume_cached(sticky, constants.AFFINITY_SHARE * lookup.prompt_tokens)
        cdef double hot, discount
        if self._pays_for_a_copy(lookup, costs, now):
            hot, discount = lookup.longest_hit, constants.PAID_DISCOUNT
        else:
            hot = lookup.prefixes.shared(self.unfinished, constants.HOT_REQUESTS + 1)
            discount = constants.COPY_DISCOUNT
        cdef long length = max(lookup.prompt_tokens, 1)
        costs.compute(constants, length, hot, discount, self._typical_tokens, now)
        # In overload, all room will soon be taken, and a hit given up for it only adds work.
        if not self._is_overloaded(len(targets)):
            costs.add_memory(constants, lookup.prompt_tokens, now)
        return costs

    cdef bint _pays_for_a_copy(self, Lookup lookup, Costs costs, double now) except -1:
        """Whether the conversations that start on the longest hit are worth a copy of it."""
        cdef Constants *constants = &self._constants
        cdef long hit = lookup.longest_hit, branches = self._branches.count(lookup.prefixes, hit)
        cdef long paid_for = branches // max(constants.BRANCHES_PER_COPY, 1)
        if paid_for and paid_for >= costs.count_caching(hit):
            return True
        cdef bint is_short = lookup.prompt_tokens <= constants.SHORT_PROMPT
        cdef bint may_move = is_short and branches >= constants.MIN_BRANCHES
        return may_move and costs.turnover_gap(hit, now) > constants.TURNOVER_GAP

    cdef bint _plan(self, QueuedRequest request, dict planned, double now, bint queues) except -1:
        """One that `queues` behind others only gets its place here, and `dispatch` then decides."""
        cdef Constants *constants = &self._constants
        cdef tuple targets = tuple(request.targets())
        if not targets:
            return True
        cdef bint must_go = now >= request._deadline
        cdef dict ahead = None if must_go else planned
        cdef Costs costs = self._score(request, targets, now)
        cdef Candidate candidate = request.candidate(costs, costs.cheapest(ahead))
        if request.claim is not None:
            candidate = <Candidate?>self._with_room(request, costs, candidate, ahead or {}, now)
        request._plan, request._step_work = candidate, constants.STEP_WORK
        request._minds_memory = not self._is_overloaded(len(targets))
        cdef bint is_deep = len(self.queue) >= constants.DEEP_QUEUE * len(targets)
        # What an engine already has, another tenant's request cannot pass.
        request._lead = constants.STEP_WORK if is_deep and request.claim is None else 0
        if must_go or (not queues and request.may_go(planned, now)):
            self._assign(request, candidate, now)
            return True
        request.recost_at = now if queues else now + constants.PLAN_TTL_S
        request.target_count = len(targets)
        cdef double size = candidate.at.prefill, due = constants.AGEING * request.due_at
        # With the logarithm, shorter requests pass even the longest one for only a few seconds.
        cdef double damped = constants.LONG_WORK * log1p(size / constants.LONG_WORK)
        request.order = request.priority, damped / candidate.target.speed + due
        request.overload_order = request.priority, size / candidate.target.speed + due
        return False

    cdef _assign(self, QueuedRequest request, Candidate candidate, double now):
        global assignments
        cdef TargetLoad target = <TargetLoad?>candidate.target
        cdef Prefixes prefixes = request.prefixes
        cdef long length = request.prompt_tokens
        cdef bint has_prompts = len(request.prompts) > 0
        cdef bint is_watched = request.streams or (has_prompts and target.cache is not None)
        request.assigned = candidate
        request.prefill = target.start(prefixes, length, candidate.at.prefill, now, is_watched)
        request.gpu_hit = request.gpu_hit_tokens(target)
        if request.timed and (indexed := request.hits.get(target.cache)) is not None:
            request._declines_hit = indexed.hit_tokens > candidate.hit_tokens
        prefixes.add_to(target.prefixes, request.gpu_hit)
        target.add_to_cache(length - request.gpu_hit, now)
        target.last_assigned, assignments = assignments, assignments + 1
        if request.conversation and has_prompts:
            self._remember(request.conversation, target)
        self._branches.add(prefixes, request.longest_hit, length)
        cdef double excess = length - self._typical_tokens
        self._typical_tokens += (1 - self._constants.TYPICAL_MEMORY) * excess
        if request.claim is not None:
            self.shares.charge(request.claim, now)
            (<object>target).room.add(request.claim, streams=request.streams)


cdef bint _any_has_tier(tuple targets) except -1:
    for target in targets:
        if (<TargetLoad?>target).tier is not None:
            return True
    return False

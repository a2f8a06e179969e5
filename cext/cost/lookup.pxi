# A request's prompts, and what each target has of them.

cdef tuple NO_PROMPT = ((), None, None, ())


@cython.final
@cython.no_gc
cdef class HitSum:
    """One pod's hits for several prompts."""

    cdef readonly long hit_tokens, in_pool
    cdef readonly dict by_medium
    cdef readonly double score

    def __cinit__(self, *hits):
        self.by_medium = {}
        for hit in hits:
            self.hit_tokens += hit.hit_tokens
            self.score += hit.score
            for medium, tokens in hit.by_medium.items():
                if tokens:
                    self.by_medium[medium] = self.by_medium.get(medium, 0) + tokens


@cython.final
cdef class Candidate:
    """What one target has cached of a request, and what serving it there would cost."""

    cdef readonly TargetLoad target
    cdef readonly long hit_tokens
    cdef Terms at

    @property
    def cost(self):
        return _as_cost(&self.at)


cdef class Lookup:
    """A request's prompts, and the hits that the index last gave for them."""

    cdef readonly object prompts
    cdef readonly long prompt_tokens, longest_hit
    cdef readonly bytes conversation
    cdef readonly Prefixes prefixes
    cdef public bint may_pull  # the request will name a source to its pod
    cdef readonly dict hits  # by cache
    cdef public dict timed  # by target, or None; these take the place of some of `hits`
    cdef public dict sources  # by target, or None: the tier to name to it

    def __cinit__(self):
        self.hits = {}

    def __init__(self, prompts, long guessed_tokens=0, bytes conversation=None):
        self._take(prompts, guessed_tokens, conversation)

    cdef _take(self, prompts, long guessed_tokens, bytes conversation):
        cdef long tokens = 0
        for prompt in prompts:
            tokens += len(prompt.tokens)
        self.prompts, self.conversation = prompts, conversation
        self.prompt_tokens = tokens or guessed_tokens
        self.prefixes = Prefixes(prompts[0] if prompts else NO_PROMPT)

    cpdef update(self, find_hits, targets):
        cdef list models = []
        cdef dict hits = {}
        cdef long longest = 0
        cdef str model, last = None
        for target in targets:
            model = (<TargetLoad?>target).model
            if model != last and model not in models:
                models.append(last := model)
        for model in models:
            for prompt in self.prompts:
                for hit in find_hits(model, prompt):
                    cache, longest = hit.pod, max(longest, <long>hit.hit_tokens)
                    if hits.setdefault(cache, hit) is not hit:
                        hits[cache] = HitSum(hits[cache], hit)
        self.hits, self.longest_hit, self.timed, self.sources = hits, longest, None, None

    def pull_from(self, target):
        """The tier to name to that target. Its own tier decides, and so can measure a new link."""
        return self.sources.get(target) if self.sources else None

    cpdef long hit_tokens(self, TargetLoad target) except -1:
        if self.timed and target in self.timed:
            return self.timed[target].hit_tokens
        hit = self.hits.get((<TargetLoad?>target).cache)
        return 0 if hit is None else hit.hit_tokens

    cpdef long gpu_hit_tokens(self, TargetLoad target) except -1:
        hit = self.hits.get((<TargetLoad?>target).cache)
        return 0 if hit is None else hit.by_medium.get("GPU", 0)

    cpdef Candidate candidate(self, Costs costs, size_t place):
        cdef Candidate candidate = Candidate.__new__(Candidate)
        candidate.target = (<Costs?>costs).targets[place]
        candidate.hit_tokens, candidate.at = self.hit_tokens(candidate.target), costs._at[place]
        return candidate

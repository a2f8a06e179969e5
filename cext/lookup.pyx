"""The fold across pods: 64 of them at once, one to a bit of a machine word.

Each group says, as a word a prefix length, which pods can serve that length. A pod's hit is the
longest length that all groups serve. Each slower tier then extends the hit by the same fold, with
what the pod already has counted as present. indexer/layout.py writes the rules that this follows.
"""

import array

cimport cython
from cpython cimport array
from cpython.list cimport PyList_GET_ITEM
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from kvfold.cext.batch cimport GPU, MEDIA
from kvfold.cext.holders cimport BANK, MAX_GROUPS, SHARDS, Holders, holders_key, lane_salt
from kvfold.cext.machine cimport ALL_ONES, ONE, gcd, trailing_zeros
from kvfold.cext.naming cimport (
    ADAPTER_MARK, IMAGE_MARK, TEXT_MARK, MarkKind, Namer, extend, mark_term, plus,
)
from kvfold.cext.table cimport find, prefetch_slot

cdef enum:
    BURST = 32  # blocks prefetched together; also how far a lookup reads past the last hit
    LONGEST = 0x7fffffff  # tokens in a prompt

cdef tuple MEDIUM_NAMES = ("GPU", "CPU", "STORAGE", "UNKNOWN")
cdef array.array NO_TOKENS = array.array("I")


cdef struct Rule:
    uint32_t group, size, reach, period, spare


cdef struct Tier:
    uint32_t medium
    bint whole_prompt
    uint64_t step  # hits are multiples of this
    uint32_t least_gain
    size_t rule_count
    Rule rules[MAX_GROUPS]


cdef struct Prompt:
    size_t length, unit
    uint64_t *names  # names[j] is of the first (j + 1) * unit tokens
    uint64_t *held  # scratch, a word a block
    uint64_t *served  # scratch, a word a step


@cython.final
@cython.no_gc
cdef class Hit:
    """What one pod has cached of one prompt."""

    cdef readonly object pod
    cdef readonly uint32_t hit_tokens
    cdef readonly double score
    cdef uint32_t gains[MEDIA]

    @property
    def by_medium(self):
        return {MEDIUM_NAMES[i]: self.gains[i] for i in range(MEDIA) if self.gains[i]}

    def __repr__(self):
        return f"Hit({self.pod!r}, {self.by_medium})"


@cython.final
cdef class Cohort:
    """Pods of one bank that have one layout. `pods` maps each one's seat to what its hits name."""

    cdef uint64_t bank, members, unit
    cdef list pods
    cdef Tier tiers[MEDIA]
    cdef int tier_count

    def __cinit__(self, dict pods not None, tiers):
        self.bank = min(pods) // BANK
        self.pods = [pods.get(self.bank * BANK + bit) for bit in range(BANK)]
        for seat in pods:
            self.members |= ONE << <int>(seat % BANK)
        if len(tiers) > MEDIA or max(pods) // BANK != self.bank:
            raise ValueError("a cohort has one bank, and a tier for each medium at most")
        for medium, rules, whole_prompt in tiers:
            self._add_tier(&self.tiers[self.tier_count], medium, tuple(rules), whole_prompt)
            self.tier_count += 1

    cdef _add_tier(self, Tier *tier, uint32_t medium, tuple rules, bint whole_prompt):
        cdef Rule rule
        if not (0 < len(rules) <= MAX_GROUPS and medium < MEDIA):
            raise ValueError(f"not a usable tier: medium {medium}, rules {rules}")
        tier.medium, tier.whole_prompt, tier.step = medium, whole_prompt, 1
        for rule.group, rule.size, rule.reach, rule.period, rule.spare in rules:
            if not 0 < rule.size <= LONGEST or rule.spare > 1:
                raise ValueError(f"not a usable tier: medium {medium}, rules {rules}")
            tier.rules[tier.rule_count] = rule
            tier.rule_count += 1
            tier.step = min(tier.step // gcd(tier.step, rule.size) * rule.size, ONE + LONGEST)
            tier.least_gain = max(tier.least_gain, rule.size)
            self.unit = gcd(self.unit, rule.size)

    cdef _collect(self, Holders holders, Prompt *prompt, const double *weights, list found):
        cdef uint32_t hits[BANK]
        cdef uint32_t gains[MEDIA][BANK]
        cdef int i, bit
        cdef Hit hit
        memset(hits, 0, sizeof(hits))
        memset(gains, 0, sizeof(gains))
        with holders.lock:
            for i in range(self.tier_count):
                self._fold(holders, prompt, &self.tiers[i], hits, gains[self.tiers[i].medium])
        for bit in range(BANK):
            if hits[bit]:
                hit = Hit.__new__(Hit)
                hit.pod, hit.hit_tokens = self.pods[bit], hits[bit]
                for i in range(MEDIA):
                    hit.gains[i] = gains[i][bit]
                    hit.score += weights[i] * gains[i][bit]
                found.append(hit)

    cdef void _fold(
        self, Holders holders, Prompt *prompt, const Tier *tier, uint32_t *hits, uint32_t *gains
    ) noexcept nogil:
        """Extend each pod's hit by what it has on one medium."""
        cdef size_t limit = prompt.length - 1 + tier.whole_prompt  # the last token is recomputed
        cdef size_t steps = limit // tier.step, i, step, per_step, blocks
        cdef const Rule *rule
        for step in range(steps):
            prompt.served[step] = self.members
        for i in range(tier.rule_count):
            rule = &tier.rules[i]
            per_step = tier.step // rule.size
            blocks = min(steps * per_step + rule.spare, limit // rule.size) if steps else 0
            _mark_covered(prompt.held, blocks, rule.size, hits)
            blocks = self._probe(holders, prompt, tier.medium, rule, blocks)
            if rule.period:
                _since_last_boundary(prompt.held, blocks, rule.size, rule.period)
            elif rule.reach:
                _over_last_blocks(prompt.held, blocks, rule.reach)
            steps = (blocks - rule.spare) // per_step if blocks else 0
            for step in range(steps):
                prompt.served[step] &= prompt.held[(step + 1) * per_step - 1 + rule.spare]
        _take_longest(prompt, tier, steps, self.members, hits, gains)

    cdef size_t _probe(
        self, Holders holders, Prompt *prompt, uint32_t medium, const Rule *rule, size_t blocks
    ) noexcept nogil:
        """Add each block's holders to `held`, and say how many blocks matter.

        Under full attention a pod counts only while its run from the start is unbroken.
        """
        cdef uint64_t salt = lane_salt(&holders.namer, self.bank, rule.group, medium)
        cdef uint64_t keys[BURST]
        cdef uint64_t unbroken = self.members
        cdef size_t units = rule.size // prompt.unit, first = 0, count, i
        while first < blocks:
            count = min(blocks - first, <size_t>BURST)
            for i in range(count):
                keys[i] = holders_key(prompt.names[(first + i + 1) * units - 1], salt)
                prefetch_slot(&holders.shards[keys[i] % SHARDS], keys[i])
            for i in range(count):
                prompt.held[first + i] |= find(&holders.shards[keys[i] % SHARDS], keys[i])[1]
                if not (rule.reach or rule.period):
                    unbroken &= prompt.held[first + i]
                    prompt.held[first + i] = unbroken
                    if not unbroken:
                        return first + i
            first += count
        return blocks


cdef void _mark_covered(
    uint64_t *held, size_t blocks, size_t size, const uint32_t *hits
) noexcept nogil:
    """Start each block with the pods whose hit on faster media already covers it."""
    cdef size_t j, covered, furthest = 0
    cdef int bit
    memset(held, 0, blocks * sizeof(uint64_t))
    for bit in range(BANK):
        covered = min(hits[bit] // size, blocks) if hits[bit] else 0
        if covered:
            held[covered - 1] |= ONE << bit
            furthest = max(furthest, covered)
    for j in range(furthest, 1, -1):
        held[j - 2] |= held[j - 1]


cdef void _over_last_blocks(uint64_t *held, size_t blocks, size_t reach) noexcept nogil:
    """Keep at each block the pods that hold the last `reach` blocks, or all if there are fewer."""
    cdef size_t spanned = 1, shift, j
    while spanned < reach and spanned < blocks:
        shift = min(spanned, reach - spanned)
        for j in range(blocks, shift, -1):
            held[j - 1] &= held[j - 1 - shift]
        spanned += shift


cdef void _since_last_boundary(
    uint64_t *held, size_t blocks, size_t size, size_t period
) noexcept nogil:
    """Keep at each block the pods that hold every block since the last multiple of `period`."""
    cdef uint64_t unbroken = ALL_ONES
    cdef size_t j, past
    for j in range(blocks):
        past = (j + 1) * size % period
        unbroken = ALL_ONES if past == 0 else held[j] if past < size else unbroken & held[j]
        held[j] = unbroken


cdef void _take_longest(
    const Prompt *prompt, const Tier *tier, size_t steps, uint64_t waiting,
    uint32_t *hits, uint32_t *gains,
) noexcept nogil:
    cdef uint64_t found
    cdef size_t length
    cdef int bit
    while steps and waiting:
        found = prompt.served[steps - 1] & waiting
        waiting &= ~found
        length = steps * tier.step
        while found:
            bit = trailing_zeros(found)
            found &= found - 1
            if tier.medium == GPU or length >= <size_t>hits[bit] + tier.least_gain:
                gains[bit] = <uint32_t>min(length, prompt.length - 1) - hits[bit]
                hits[bit] += gains[bit]
        steps -= 1


cdef _add_mark(const Namer *namer, Prompt *prompt, MarkKind kind, str text, size_t position):
    cdef bytes encoded = text.encode("utf-8", "surrogatepass")
    cdef size_t j = position // prompt.unit, after = prompt.unit - 1 - position % prompt.unit
    if j < prompt.length // prompt.unit:
        prompt.names[j] = plus(
            prompt.names[j], mark_term(namer, kind, <const uint8_t *>encoded, len(encoded), after)
        )


cdef _mark_prompt(const Namer *namer, Prompt *prompt, adapter, salt, images):
    """Start each name as the sum of the marks in its own unit."""
    memset(prompt.names, 0, prompt.length // prompt.unit * sizeof(uint64_t))
    if adapter:
        _add_mark(namer, prompt, ADAPTER_MARK, adapter, 0)
    if salt:
        _add_mark(namer, prompt, TEXT_MARK, salt, 0)
    for identifier, offset in images:
        _add_mark(namer, prompt, IMAGE_MARK, identifier, offset)


cdef void _name_prompt(const Namer *namer, Prompt *prompt, const uint32_t *tokens) noexcept nogil:
    cdef uint64_t name = namer.root
    cdef size_t j
    for j in range(prompt.length // prompt.unit):
        name = extend(namer, name, tokens + j * prompt.unit, prompt.unit)
        if prompt.names[j]:
            name = plus(name, prompt.names[j])
        prompt.names[j] = name


cdef array.array _packed(tokens):
    if isinstance(tokens, array.array) and tokens.typecode == "I":
        return tokens
    cdef list ids = tokens if type(tokens) is list else list(tokens)
    cdef array.array packed = array.clone(NO_TOKENS, len(ids), zero=False)
    cdef Py_ssize_t i
    try:
        for i in range(len(packed)):
            # Borrowing spares a write to each int. Other types run code, which may change `ids`.
            if i < len(ids) and type(<object>PyList_GET_ITEM(ids, i)) is int:
                packed.data.as_uints[i] = <object>PyList_GET_ITEM(ids, i)
            else:
                packed.data.as_uints[i] = ids[i]
    except OverflowError:
        raise ValueError("token ids must be from 0 to 2**32 - 1") from None
    return packed


def lookup(Holders holders not None, cohorts, tokens, adapter, salt, images, weights):
    """A `Hit` for each pod that has one. An array of type "I" is read in place."""
    cdef double[MEDIA] medium_weights = weights
    cdef tuple all_cohorts = tuple(cohorts)
    cdef array.array ids = _packed(tokens)
    cdef Prompt prompt = Prompt(min(len(ids), <Py_ssize_t>LONGEST), 0, NULL, NULL, NULL)
    cdef list found = []
    for cohort in all_cohorts:
        prompt.unit = gcd(prompt.unit, (<Cohort?>cohort).unit)
    if not 0 < prompt.unit <= prompt.length:
        return found
    cdef size_t count = prompt.length // prompt.unit
    prompt.names = <uint64_t *>malloc(3 * count * sizeof(uint64_t))
    if prompt.names == NULL:
        raise MemoryError()
    prompt.held, prompt.served = prompt.names + count, prompt.names + 2 * count
    try:
        _mark_prompt(&holders.namer, &prompt, adapter, salt, images)
        _name_prompt(&holders.namer, &prompt, ids.data.as_uints)
        for cohort in all_cohorts:
            (<Cohort>cohort)._collect(holders, &prompt, medium_weights, found)
    finally:
        free(prompt.names)
    return found

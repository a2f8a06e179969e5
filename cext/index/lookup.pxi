# The fold across pods: 64 of them at once, one to a bit of a machine word.
#
# Each group says, as a word a prefix length, which pods can serve that length. A pod's hit is the
# longest length that all groups serve. Each slower tier then extends the hit by the same fold, with
# what the pod already has counted as present. indexer/rules.py writes the rules that this follows.

cdef enum:
    AHEAD = 16  # blocks being fetched, at most; fewer at first, where most searches end
    LONGEST = 0x7fffffff  # tokens in a prompt

cdef tuple MEDIUM_NAMES = ("GPU", "CPU", "STORAGE", "UNKNOWN")


cdef struct Rule:  # these two are as in indexer/rules.py
    uint32_t group_idx, size, reach, period, spare, parts, slack


cdef struct Tier:
    uint32_t medium
    uint64_t step
    uint32_t least_gain, unmatched, unserved
    size_t rule_count
    Rule rules[MAX_GROUPS]


cdef struct Prompt:
    size_t length
    Names names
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

    def lent_to(self, pod, Hit own, double weight):
        """The hit of a pod that can load this one, which is all on the CPU."""
        if own is not None and own.hit_tokens >= self.hit_tokens:
            return own
        cdef Hit hit = Hit.__new__(Hit)
        if own is not None:
            hit.gains, hit.score, hit.hit_tokens = own.gains, own.score, own.hit_tokens
        cdef uint32_t gain = self.hit_tokens - hit.hit_tokens
        hit.pod, hit.hit_tokens = pod, self.hit_tokens
        hit.gains[<int>CPU] += gain
        hit.score += gain * weight
        return hit

    def __repr__(self):
        return f"Hit({self.pod!r}, {self.by_medium})"


@cython.final
cdef class Cohort:
    """Pods of one bank that have one layout. `pods` maps each one's seat to what its hits name."""

    cdef uint64_t bank, members, unit
    cdef uint32_t lookahead
    cdef list pods
    cdef Tier tiers[MEDIA]
    cdef int tier_count

    def __cinit__(self, dict pods not None, tiers, uint32_t lookahead):
        self.bank, self.lookahead = min(pods) // BANK, lookahead
        self.pods = [pods.get(self.bank * BANK + bit) for bit in range(BANK)]
        for seat in pods:
            self.members |= ONE << <int>(seat % BANK)
        if len(tiers) > MEDIA or max(pods) // BANK != self.bank:
            raise ValueError("a cohort has one bank, and a tier for each medium at most")
        for given in tiers:
            if not self._add_tier(&self.tiers[self.tier_count], given):
                raise ValueError(f"not a usable tier: {given}")
            self.tier_count += 1

    cdef bint _add_tier(self, Tier *tier, given) except -1:
        cdef Rule rule
        tier.medium, rules, step, tier.least_gain, tier.unmatched, tier.unserved = given
        tier.step, rules = min(step, ONE + LONGEST), tuple(rules)
        if not 0 < len(rules) <= MAX_GROUPS or tier.medium >= MEDIA:
            return False
        for each in rules:
            rule = each._asdict()
            if not (0 < rule.size <= LONGEST and rule.spare <= 1 and rule.parts):
                return False
            tier.rules[tier.rule_count] = rule
            tier.rule_count += 1
            self.unit = gcd(self.unit, rule.size)
        return tier.step >= self.unit and tier.unmatched >= self.lookahead

    cdef _collect(self, PrefixTable holders, Prompt *prompt, const double *weights, list found):
        cdef uint32_t hits[BANK]
        cdef uint32_t gains[MEDIA][BANK]
        cdef int i, bit
        cdef Hit hit
        with holders.turnstile, holders.lock:
            if self._lacks_the_first_block(holders, &prompt.names):
                return
            memset(hits, 0, sizeof(hits))
            memset(gains, 0, sizeof(gains))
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

    cdef bint _lacks_the_first_block(self, PrefixTable holders, const Names *names) noexcept nogil:
        """On every tier, in a group that needs it. That settles most banks of a large fleet."""
        cdef const Rule *rule
        cdef uint64_t salt, key
        cdef int i
        for i in range(self.tier_count):
            rule = &self.tiers[i].rules[0]
            if rule.reach or rule.period or rule.parts > 1 or rule.size > names.count * names.unit:
                return False
            salt = lane_salt(&holders.namer, self.bank, rule.group_idx, self.tiers[i].medium)
            key = holders_key(names.at[rule.size // names.unit - 1], salt)
            if find(&holders.shards[salt % SHARDS], key)[1] & self.members:
                return False
        return True

    cdef void _fold(
        self, PrefixTable holders, Prompt *prompt, const Tier *tier, uint32_t *hits, uint32_t *gains
    ) noexcept nogil:
        """Extend each pod's hit by what it has on one medium."""
        if prompt.length <= max(tier.unmatched, tier.unserved):
            return
        cdef size_t limit = prompt.length - tier.unmatched
        cdef size_t steps = limit // tier.step, i, step, blocks
        cdef bint all_full = not tier.rules[tier.rule_count - 1].reach  # as those come first
        cdef size_t most = limit if all_full else prompt.length - tier.unserved  # to count as gain
        cdef uint64_t waiting = self.members
        cdef const Rule *rule
        for step in range(steps):
            prompt.served[step] = self.members
        for i in range(tier.rule_count):
            rule = &tier.rules[i]
            blocks = (steps * tier.step + rule.size - 1) // rule.size + rule.spare + rule.parts - 1
            blocks = min(blocks, limit // rule.size) if steps else 0
            _mark_covered(prompt.held, blocks, rule.size, hits)
            blocks = self._probe(holders, prompt, tier.medium, rule, blocks)
            if rule.period:
                _since_last_boundary(prompt.held, blocks, rule.size, rule.period)
            elif rule.reach:
                _over_last_blocks(prompt.held, blocks, rule.reach)
            elif rule.parts > 1:
                _up_to_the_longest_part(prompt.held, blocks, rule.parts)
            steps = min(steps, (blocks - rule.spare) * rule.size // tier.step) if blocks else 0
            _keep_served(prompt, steps, tier.step, rule)
            if tier.least_gain > 1 and not rule.reach:
                waiting &= _gain_a_chunk(prompt, min(steps * tier.step, most), rule.size, hits)
        _take_longest(prompt, tier, steps, waiting, most, hits, gains)

    cdef size_t _probe(
        self, PrefixTable holders, Prompt *prompt, uint32_t medium, const Rule *rule, size_t blocks
    ) noexcept nogil:
        """Add each block's holders to `held`, and say how many blocks matter.

        Under full attention a pod counts only while its run of whole blocks is unbroken. A block's
        row most often follows its parent's, so the index is asked only when it does not.
        """
        cdef uint64_t salt = lane_salt(&holders.namer, self.bank, rule.group_idx, medium)
        cdef const Table *table = &holders.shards[salt % SHARDS]
        cdef const uint64_t *row = table.rows
        cdef uint64_t unbroken = self.members, key
        cdef size_t units = rule.size // prompt.names.unit, parts = rule.parts, fetched = 0, i
        cdef size_t next_whole = blocks if rule.reach or rule.period else parts - 1
        for i in range(blocks):
            key = holders_key(prompt.names.at[(i + 1) * units - 1], salt)
            if row[table.stride] == key:
                row += table.stride
            else:
                fetched = max(fetched, i)
                while fetched < min(blocks, 4 * i, i + AHEAD):
                    fetched += 1
                    prefetch_key(table, holders_key(prompt.names.at[fetched * units - 1], salt))
                row = find(table, key)
            prompt.held[i] |= row[1]
            if i == next_whole:
                next_whole += parts
                unbroken &= prompt.held[i]
                prompt.held[i] = unbroken
                if not unbroken:
                    return i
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


cdef void _up_to_the_longest_part(uint64_t *held, size_t count, size_t parts) noexcept nogil:
    """Keep at each part the pods that hold all earlier blocks, and this much or more of its own."""
    cdef uint64_t earlier, later
    cdef size_t start = 0, j
    while start < count:
        earlier, later = held[start - 1] if start else ALL_ONES, 0
        for j in range(min(start + parts, count), start, -1):
            later |= held[j - 1]
            held[j - 1] = earlier & later
        start += parts


cdef void _keep_served(
    Prompt *prompt, size_t steps, size_t step_size, const Rule *rule
) noexcept nogil:
    """Keep at each step the pods that this group lets serve it."""
    cdef size_t per_step = step_size // rule.size, spare = rule.spare, step, blocks
    if step_size % rule.size == 0:
        for step in range(steps):
            prompt.served[step] &= prompt.held[(step + 1) * per_step - 1 + spare]
        return
    for step in range(steps):  # it may end inside a chunk
        blocks = ((step + 1) * step_size + rule.size - 1) // rule.size
        prompt.served[step] &= prompt.held[blocks - 1]
        if blocks > 1 and blocks * rule.size - (step + 1) * step_size > rule.slack:
            prompt.served[step] &= prompt.held[blocks - 2]


cdef uint64_t _gain_a_chunk(
    const Prompt *prompt, size_t most, size_t size, const uint32_t *hits
) noexcept nogil:
    """The pods whose run in a full group passes their hit by a chunk, within `most` tokens."""
    cdef uint64_t found = 0
    cdef int bit
    for bit in range(BANK):
        if hits[bit] + size <= most:
            found |= prompt.held[(hits[bit] + size - 1) // size] & ONE << bit
    return found


cdef void _take_longest(
    const Prompt *prompt, const Tier *tier, size_t steps, uint64_t waiting, size_t most,
    uint32_t *hits, uint32_t *gains,
) noexcept nogil:
    cdef uint64_t found
    cdef size_t length, counted
    cdef int bit
    while steps and waiting:
        found = prompt.served[steps - 1] & waiting
        waiting &= ~found
        length = min(steps * tier.step, prompt.length - tier.unserved)
        counted = min(steps * tier.step, most)
        while found:
            bit = trailing_zeros(found)
            found &= found - 1
            if length > hits[bit] and counted - hits[bit] >= tier.least_gain:
                gains[bit] = <uint32_t>length - hits[bit]
                hits[bit] = <uint32_t>length
        steps -= 1


def lookup(PrefixTable holders not None, cohorts, tokens, adapter, salt, images, weights):
    """A `Hit` for each pod that has one. An array of type "I" is read in place.

    The prompt is named again for each cohort whose lookahead differs from the one before.
    """
    cdef double[MEDIA] medium_weights = weights
    cdef tuple all_cohorts = tuple(cohorts), all_images = tuple(images)
    cdef array.array ids = packed(tokens, NO_TOKENS)
    cdef size_t length = min(len(ids), <Py_ssize_t>LONGEST)
    cdef Prompt prompt = Prompt(length, Names(0, 0, 0, NULL), NULL, NULL)
    cdef Names *names = &prompt.names
    cdef list found = []
    cdef Cohort cohort
    for each in all_cohorts:
        names.unit = gcd(names.unit, (<Cohort?>each).unit)
    if not 0 < names.unit <= length:
        return found
    cdef size_t most = length // names.unit
    names.at = <uint64_t *>malloc(3 * most * sizeof(uint64_t))
    if names.at == NULL:
        raise MemoryError()
    prompt.held, prompt.served = names.at + most, names.at + 2 * most
    try:
        for cohort in all_cohorts:
            if cohort.lookahead >= length:
                continue
            if not names.count or names.lookahead != cohort.lookahead:
                names.lookahead = cohort.lookahead
                names.count = (length - names.lookahead) // names.unit
                name_prompt(&holders.namer, names, ids.data.as_uints, adapter, salt, all_images)
            cohort._collect(holders, &prompt, medium_weights, found)
    finally:
        free(names.at)
    return found

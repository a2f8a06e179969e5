# Looks a prompt up by folding across pods: 64 at once, one to each bit of a machine word.
#
# For each prefix length, each KV-cache group gives a word of the pods that can serve that length. A
# pod's hit is the longest length that all groups serve. Each slower medium then extends the hit by
# the same fold, counting the hit so far as present. The rules come from indexer/core/rules.py.

cdef enum:
    AHEAD = 16  # blocks being prefetched, at most; fewer at first, where most searches end
    MAX_TOKENS = 0x7fffffff  # tokens in a prompt

cdef tuple MEDIUM_NAMES = ("GPU", "CPU", "STORAGE", "UNKNOWN")


cdef struct Rule:  # indexer/core/rules.py explains this and `MediumRules`
    uint32_t group_idx, size, reach, period, spare, parts, slack


cdef struct MediumRules:
    uint32_t medium
    uint64_t step
    uint32_t least_gain, unmatched, unserved
    size_t rule_count
    Rule by_group[MAX_GROUPS]


cdef struct Prompt:
    size_t length
    PromptHashes hashes
    uint64_t *cached  # scratch: for each block, the pods that have it
    uint64_t *served  # scratch: for each step, the pods that can serve it


@cython.final
@cython.no_gc
cdef class Hit:
    """What one pod has cached of one prompt."""

    cdef readonly object pod
    cdef readonly uint32_t hit_tokens
    cdef readonly double score
    cdef readonly uint32_t in_pool  # the hit in its shared tier's memory, which others can pull
    cdef uint32_t gains[MEDIA]

    @property
    def by_medium(self):
        return {MEDIUM_NAMES[i]: self.gains[i] for i in range(MEDIA) if self.gains[i]}

    def credited_to(self, pod, Hit own, double cpu_weight, double storage_weight):
        """Return the pod's hit: its `own`, extended by this hit on its shared tier."""
        if own is not None and own.hit_tokens >= self.hit_tokens:
            own.in_pool = self.gains[<int>CPU]
            return own
        cdef Hit hit = Hit.__new__(Hit)
        hit.in_pool = self.gains[<int>CPU]
        if own is not None:
            hit.gains, hit.score, hit.hit_tokens = own.gains, own.score, own.hit_tokens
        cdef uint32_t gain = self.hit_tokens - hit.hit_tokens
        cdef uint32_t on_disk = min(gain, self.gains[<int>STORAGE])  # the hit's last tokens
        hit.pod, hit.hit_tokens = pod, self.hit_tokens
        hit.gains[<int>CPU] += gain - on_disk
        hit.gains[<int>STORAGE] += on_disk
        hit.score += (gain - on_disk) * cpu_weight + on_disk * storage_weight
        return hit

    def __repr__(self):
        return f"Hit({self.pod!r}, {self.by_medium})"


@cython.final
cdef class LayoutGroup:
    """Pods of one 64-pod word that share a layout. `pods` maps each slot to its `Hit.pod`."""

    cdef uint64_t pod_word, members, unit
    cdef uint32_t lookahead
    cdef list pods
    cdef MediumRules media[MEDIA]
    cdef int medium_count

    def __cinit__(self, dict pods not None, media, uint32_t lookahead):
        self.pod_word, self.lookahead = min(pods) // PODS_PER_WORD, lookahead
        self.pods = [pods.get(self.pod_word * PODS_PER_WORD + bit) for bit in range(PODS_PER_WORD)]
        for slot in pods:
            self.members |= ONE << <int>(slot % PODS_PER_WORD)
        if len(media) > MEDIA or max(pods) // PODS_PER_WORD != self.pod_word:
            raise ValueError("a layout group has one word of pods, and rules for each medium once")
        for given in media:
            if not self._set_rules(&self.media[self.medium_count], given):
                raise ValueError(f"these medium rules are not usable: {given}")
            self.medium_count += 1

    cdef bint _set_rules(self, MediumRules *rules, given) except -1:
        cdef Rule rule
        rules.medium, by_group, step, rules.least_gain, rules.unmatched, rules.unserved = given
        rules.step, by_group = min(step, ONE + MAX_TOKENS), tuple(by_group)
        if not 0 < len(by_group) <= MAX_GROUPS or rules.medium >= MEDIA:
            return False
        for each in by_group:
            rule = each._asdict()
            if not (0 < rule.size <= MAX_TOKENS and rule.spare <= 1 and rule.parts):
                return False
            rules.by_group[rules.rule_count] = rule
            rules.rule_count += 1
            self.unit = gcd(self.unit, rule.size)
        return rules.step >= self.unit and rules.unmatched >= self.lookahead

    cdef _collect(self, PrefixTable table, Prompt *prompt, const double *weights, list found):
        cdef uint32_t hits[PODS_PER_WORD]
        cdef uint32_t gains[MEDIA][PODS_PER_WORD]
        cdef int i, bit
        cdef Hit hit
        with table.turnstile, table.lock:
            if self._lacks_the_first_block(table, &prompt.hashes):
                return
            memset(hits, 0, sizeof(hits))
            memset(gains, 0, sizeof(gains))
            for i in range(self.medium_count):
                self._fold(table, prompt, &self.media[i], hits, gains[self.media[i].medium])
        for bit in range(PODS_PER_WORD):
            if hits[bit]:
                hit = Hit.__new__(Hit)
                hit.pod, hit.hit_tokens = self.pods[bit], hits[bit]
                for i in range(MEDIA):
                    hit.gains[i] = gains[i][bit]
                    hit.score += weights[i] * gains[i][bit]
                found.append(hit)

    cdef bint _lacks_the_first_block(
        self, PrefixTable table, const PromptHashes *hashes
    ) noexcept nogil:
        """Whether no pod has a needed first block on any medium, as in most of a large fleet."""
        cdef const Rule *rule
        cdef size_t length = hashes.count * hashes.unit
        cdef uint64_t salt, key
        cdef int i
        for i in range(self.medium_count):
            rule = &self.media[i].by_group[0]
            if rule.reach or rule.period or rule.parts > 1 or rule.size > length:
                return False
            salt = pool_salt(&table.hasher, self.pod_word, rule.group_idx, self.media[i].medium)
            key = prefix_key(hashes.at[rule.size // hashes.unit - 1], salt)
            if find(&table.shards[salt % SHARDS], key)[1] & self.members:
                return False
        return True

    cdef void _fold(
        self, PrefixTable table, Prompt *prompt, const MediumRules *rules,
        uint32_t *hits, uint32_t *gains,
    ) noexcept nogil:
        """Extend each pod's hit by what it has on one medium."""
        if prompt.length <= max(rules.unmatched, rules.unserved):
            return
        cdef size_t limit = prompt.length - rules.unmatched
        cdef size_t steps = limit // rules.step, i, step, blocks
        cdef bint all_full = not rules.by_group[rules.rule_count - 1].reach  # those come first
        cdef size_t most = limit if all_full else prompt.length - rules.unserved  # to count as gain
        cdef uint64_t waiting = self.members
        cdef const Rule *rule
        cdef uint64_t *served = prompt.served
        for step in range(steps):
            served[step] = waiting
        for i in range(rules.rule_count):
            rule = &rules.by_group[i]
            blocks = (steps * rules.step + rule.size - 1) // rule.size + rule.spare + rule.parts - 1
            blocks = min(blocks, limit // rule.size) if steps else 0
            _mark_covered(prompt.cached, blocks, rule.size, hits)
            blocks = self._probe(table, prompt, rules.medium, rule, blocks)
            if rule.period:
                _since_last_boundary(prompt.cached, blocks, rule.size, rule.period)
            elif rule.reach:
                _over_last_blocks(prompt.cached, blocks, rule.reach)
            elif rule.parts > 1:
                _up_to_the_longest_part(prompt.cached, blocks, rule.parts)
            steps = min(steps, (blocks - rule.spare) * rule.size // rules.step) if blocks else 0
            _keep_served(prompt, steps, rules.step, rule)
            if rules.least_gain > 1 and not rule.reach:
                waiting &= _gain_a_chunk(prompt, min(steps * rules.step, most), rule.size, hits)
        _take_longest(prompt, rules, steps, waiting, most, hits, gains)

    cdef size_t _probe(
        self, PrefixTable table, Prompt *prompt, uint32_t medium, const Rule *rule, size_t blocks
    ) noexcept nogil:
        """Add the pods that have each block to `prompt.cached`. Return how many blocks matter.

        Under full attention a pod counts only while its run of whole blocks is unbroken. A block's
        row most often follows its parent's, so the buckets are probed only when it does not.
        """
        cdef uint64_t salt = pool_salt(&table.hasher, self.pod_word, rule.group_idx, medium)
        cdef const Table *shard = &table.shards[salt % SHARDS]
        cdef const uint64_t *row = shard.rows
        cdef uint64_t unbroken = self.members, key
        cdef size_t units = rule.size // prompt.hashes.unit, parts = rule.parts, fetched = 0, i
        cdef size_t next_whole = blocks if rule.reach or rule.period else parts - 1
        for i in range(blocks):
            key = prefix_key(prompt.hashes.at[(i + 1) * units - 1], salt)
            if row[shard.stride] == key:
                row += shard.stride
            else:
                fetched = max(fetched, i)
                while fetched < min(blocks, 4 * i, i + AHEAD):
                    fetched += 1
                    prefetch_key(shard, prefix_key(prompt.hashes.at[fetched * units - 1], salt))
                row = find(shard, key)
            prompt.cached[i] |= row[1]
            if i == next_whole:
                next_whole += parts
                unbroken &= prompt.cached[i]
                prompt.cached[i] = unbroken
                if not unbroken:
                    return i
        return blocks


cdef void _mark_covered(
    uint64_t *cached, size_t blocks, size_t size, const uint32_t *hits
) noexcept nogil:
    """Start each block with the pods whose hit on faster media already covers it."""
    cdef size_t j, covered, furthest = 0
    cdef int bit
    memset(cached, 0, blocks * sizeof(uint64_t))
    for bit in range(PODS_PER_WORD):
        covered = min(hits[bit] // size, blocks) if hits[bit] else 0
        if covered:
            cached[covered - 1] |= ONE << bit
            furthest = max(furthest, covered)
    for j in range(furthest, 1, -1):
        cached[j - 2] |= cached[j - 1]


cdef void _over_last_blocks(uint64_t *cached, size_t blocks, size_t reach) noexcept nogil:
    """Keep at each block the pods that have its last `reach` blocks, or all if fewer."""
    cdef size_t spanned = 1, shift, j
    while spanned < reach and spanned < blocks:
        shift = min(spanned, reach - spanned)
        for j in range(blocks, shift, -1):
            cached[j - 1] &= cached[j - 1 - shift]
        spanned += shift


cdef void _since_last_boundary(
    uint64_t *cached, size_t blocks, size_t size, size_t period
) noexcept nogil:
    """Keep at each block the pods that have every block since the last multiple of `period`."""
    cdef uint64_t unbroken = ALL_ONES
    cdef size_t j, past
    for j in range(blocks):
        past = (j + 1) * size % period
        unbroken = ALL_ONES if past == 0 else cached[j] if past < size else unbroken & cached[j]
        cached[j] = unbroken


cdef void _up_to_the_longest_part(uint64_t *cached, size_t count, size_t parts) noexcept nogil:
    """Keep at each part the pods that have all earlier blocks, and at least this part."""
    cdef uint64_t earlier, later
    cdef size_t start = 0, j
    while start < count:
        earlier, later = cached[start - 1] if start else ALL_ONES, 0
        for j in range(min(start + parts, count), start, -1):
            later |= cached[j - 1]
            cached[j - 1] = earlier & later
        start += parts


cdef void _keep_served(
    Prompt *prompt, size_t steps, size_t step_size, const Rule *rule
) noexcept nogil:
    """Keep at each step the pods for which this group can serve that length."""
    cdef size_t per_step = step_size // rule.size, spare = rule.spare, step, blocks
    cdef uint64_t *served = prompt.served
    cdef const uint64_t *cached = prompt.cached
    if step_size % rule.size == 0:
        for step in range(steps):
            served[step] &= cached[(step + 1) * per_step - 1 + spare]
        return
    for step in range(steps):  # it may end inside a chunk
        blocks = ((step + 1) * step_size + rule.size - 1) // rule.size
        served[step] &= cached[blocks - 1]
        if blocks > 1 and blocks * rule.size - (step + 1) * step_size > rule.slack:
            served[step] &= cached[blocks - 2]


cdef uint64_t _gain_a_chunk(
    const Prompt *prompt, size_t most, size_t size, const uint32_t *hits
) noexcept nogil:
    """Return the pods whose run in a full group passes their hit by a chunk, within `most`."""
    cdef uint64_t found = 0
    cdef int bit
    for bit in range(PODS_PER_WORD):
        if hits[bit] + size <= most:
            found |= prompt.cached[(hits[bit] + size - 1) // size] & ONE << bit
    return found


cdef uint64_t _in_any(const uint64_t *words, size_t count) noexcept nogil:
    cdef uint64_t found = 0
    cdef size_t i
    for i in range(count):
        found |= words[i]
    return found


cdef void _take_longest(
    const Prompt *prompt, const MediumRules *rules, size_t steps, uint64_t waiting, size_t most,
    uint32_t *hits, uint32_t *gains,
) noexcept nogil:
    cdef uint64_t found
    cdef size_t length, counted
    cdef int bit
    waiting &= _in_any(prompt.served, steps)  # or a pod with no hit would be sought at every step
    while steps and waiting:
        found = prompt.served[steps - 1] & waiting
        waiting &= ~found
        length = min(steps * rules.step, prompt.length - rules.unserved)
        counted = min(steps * rules.step, most)
        while found:
            bit = trailing_zeros(found)
            found &= found - 1
            if length > hits[bit] and counted - hits[bit] >= rules.least_gain:
                gains[bit] = <uint32_t>length - hits[bit]
                hits[bit] = <uint32_t>length
        steps -= 1


def lookup(PrefixTable table not None, layout_groups, tokens, adapter, salt, images, weights):
    """Return a `Hit` for each pod that has one. An array of type "I" is read in place.

    The prompt is hashed again for each layout group whose lookahead differs from the one before.
    """
    cdef double[MEDIA] medium_weights = weights
    cdef tuple all_groups = tuple(layout_groups), all_images = tuple(images)
    cdef array.array ids = packed(tokens, NO_TOKENS)
    cdef size_t length = min(len(ids), <Py_ssize_t>MAX_TOKENS)
    cdef Prompt prompt = Prompt(length, PromptHashes(0, 0, 0, NULL), NULL, NULL)
    cdef PromptHashes *hashes = &prompt.hashes
    cdef list found = []
    cdef LayoutGroup layout_group
    for each in all_groups:
        hashes.unit = gcd(hashes.unit, (<LayoutGroup?>each).unit)
    if not 0 < hashes.unit <= length:
        return found
    cdef size_t most = length // hashes.unit
    hashes.at = <uint64_t *>malloc(3 * most * sizeof(uint64_t))
    if hashes.at == NULL:
        raise MemoryError()
    prompt.cached, prompt.served = hashes.at + most, hashes.at + 2 * most
    try:
        for layout_group in all_groups:
            if layout_group.lookahead >= length:
                continue
            if not hashes.count or hashes.lookahead != layout_group.lookahead:
                hashes.lookahead = layout_group.lookahead
                hashes.count = (length - hashes.lookahead) // hashes.unit
                hash_prompt(&table.hasher, hashes, ids.data.as_uints, adapter, salt, all_images)
            layout_group._collect(table, &prompt, medium_weights, found)
    finally:
        free(hashes.at)
    return found

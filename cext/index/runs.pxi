# Finds the parts of a prompt that one publisher has cached, whether or not they make a hit.


def cached_runs(PrefixTable table not None, size_t slot, prompt, rule, uint32_t medium, lookahead):
    """Return the cached ranges of tokens, in order. `rule` is a `rules.Rule`."""
    cdef size_t size = rule.size, parts = rule.parts, i, start
    cdef array.array hashes = prefix_hashes_of(&table.hasher, prompt, size, lookahead)
    cdef uint64_t salt = pool_salt(&table.hasher, slot // PODS_PER_WORD, rule.group_idx, medium)
    if not parts:
        raise ValueError("a block has at least one part")
    runs = []
    for i in range(<size_t>len(hashes)):
        if table.has(hashes.data.as_ulonglongs[i], salt, slot):
            start = i // parts * parts * size  # a partial block covers its earlier parts too
            if runs and runs[len(runs) - 1][1] >= start:
                start = runs.pop()[0]
            runs.append((start, (i + 1) * size))
    return runs

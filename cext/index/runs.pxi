# Which parts of a prompt one publisher holds, whether or not they make a hit.


def held_runs(PrefixTable holders not None, size_t seat, prompt, rule, uint32_t medium, lookahead):
    """Ranges of tokens, in order. `rule` is an `indexer.rules.Rule`."""
    cdef size_t size = rule.size, parts = rule.parts, i, start
    cdef array.array names = names_of(&holders.namer, prompt, size, lookahead)
    cdef uint64_t salt = lane_salt(&holders.namer, seat // BANK, rule.group_idx, medium)
    if not parts:
        raise ValueError("a block has at least one part")
    runs = []
    for i in range(<size_t>len(names)):
        if holders.holds(names.data.as_ulonglongs[i], salt, seat % BANK):
            start = i // parts * parts * size  # a partial block covers its earlier parts too
            if runs and runs[len(runs) - 1][1] >= start:
                start = runs.pop()[0]
            runs.append((start, (i + 1) * size))
    return runs

"""The engine's rules for a cache hit, one to a function, as data for the lookup in cext/index."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...decoder.topic import TierTopic
from .layout import CPU, GPU, STORAGE, Group, Layout, Pool

UNBOUNDED = 2**31  # tokens; more than a prompt has


class Rule(NamedTuple):
    """The blocks that one group needs to serve a prefix. With no reach or period: all."""

    group_idx: int
    size: int  # tokens in a block, in a partial block, or in an offloaded chunk
    reach: int = 0  # only this many last blocks are needed
    period: int = 0  # only the blocks since the last multiple of this many tokens are needed
    spare: int = 0  # blocks needed past the end of the hit
    parts: int = 1  # in a whole block; a hit may end in the block after the last whole one
    slack: int = UNBOUNDED  # a hit that ends more tokens before its chunk does needs one chunk more


class MediumRules(NamedTuple):
    """How a prompt matches on one medium."""

    medium: int
    by_group: tuple[Rule, ...]
    step: int  # a match is a multiple of this
    least_gain: int  # a smaller gain over faster media is none; a full group must gain a chunk
    unmatched: int  # tokens at the prompt's end that no match reaches
    unserved: int  # tokens at the prompt's end that are computed even if they match


class MatchPlan(NamedTuple):
    """How to look a prompt up on one publisher: the rules of each medium, fastest first."""

    lookahead: int = 0
    media: tuple[MediumRules, ...] = ()


def match_plan(layout: Layout) -> MatchPlan:
    groups = layout.groups
    if a_full_group_is_yet_to_show(groups):
        return MatchPlan()
    media = [gpu_rules(layout)] if groups and all(group.size for group in groups) else []
    for medium in sorted({m for group in groups for m in group.chunks} | set(layout.standalone)):
        if medium in layout.standalone:
            media.append(own_chunks_serve_every_group(layout, layout.standalone[medium]))
        elif all(medium in group.chunks for group in groups):
            media.append(offload_rules(layout, medium))
    return MatchPlan(layout.lookahead, tuple(filter(its_blocks_fit_a_prompt, media)))


def a_full_group_is_yet_to_show(groups: Sequence[Group]) -> bool:
    """Return whether the groups' numbers leave a gap, which a full-attention group may fill."""
    has_gap = any(group.idx >= len(groups) for group in groups)
    return has_gap and not any(group.is_full for group in groups)


def its_blocks_fit_a_prompt(rules: MediumRules) -> bool:
    return all(0 < rule.size < UNBOUNDED for rule in rules.by_group)


# On the GPU


def gpu_rules(layout: Layout) -> MediumRules:
    part = hits_may_end_on_parts(layout.groups)
    rules = _full_first(
        with_dropped_block(in_parts(_gpu_rule(group), part), group) for group in layout.groups
    )
    step = math.lcm(*(rule.size for rule in rules))
    return MediumRules(GPU, rules, step, 1, layout.margin, layout.margin)


def _gpu_rule(group: Group) -> Rule:
    rule = Rule(group.idx, group.size)
    if group.is_mamba:
        return mamba_needs_the_last_state(rule)
    if group.is_chunked_local:
        return chunked_local_needs_its_current_chunk(rule, group.declared.attention_chunk_size)
    if group.is_windowed:
        return window_needs_its_last_blocks(rule, group.window or 0)
    return rule


def mamba_needs_the_last_state(rule: Rule) -> Rule:
    return rule._replace(reach=1)


def chunked_local_needs_its_current_chunk(rule: Rule, chunk_size: int | None) -> Rule:
    return rule._replace(period=chunk_size or 0)


def window_needs_its_last_blocks(rule: Rule, window: int) -> Rule:
    # The window includes the token being computed.
    return rule._replace(reach=max(1, math.ceil((window - 1) / rule.size)))


def hits_may_end_on_parts(groups: Sequence[Group]) -> int | None:
    """Return the partial block size, if a mamba group's blocks are larger and windows use it."""
    mamba_first = sorted(groups, key=lambda group: not group.is_mamba)
    part = next((group.part for group in mamba_first if group.part), None)
    if not part or not any(group.is_mamba and group.size > part for group in groups):
        return None
    fits = (g.size % part == 0 if g.is_full or g.is_mamba else g.size == part for g in groups)
    return part if all(fits) else None


def in_parts(rule: Rule, part: int | None) -> Rule:
    if not part:
        return rule
    return rule._replace(size=part, parts=1 if rule.reach else rule.size // part)


def with_dropped_block(rule: Rule, group: Group) -> Rule:
    """Return the rule for EAGLE and MTP, which up to vLLM 0.32 recompute the last matched block."""
    if not group.declared.drop_last_block:
        return rule
    return rule._replace(spare=1, reach=rule.reach and rule.reach + 1)


def used_by_a_request(layout: Layout, length: int) -> Iterator[tuple[Group, int]]:
    """Yield (group, first token) for what a running request keeps of a hit of this length."""
    groups = [group for group in layout.groups if group.size]
    if len(groups) > 1 and not any(group.size_is_sure for group in groups):
        return  # all stores so far may have been of partial blocks, whose parents are not cached
    ends_a_hit = not hits_may_end_on_parts(groups) and all(length % g.size == 0 for g in groups)
    for group in groups:
        rule = _gpu_rule(group)
        if rule.period and ends_a_hit and length % rule.period:
            yield group, length - length % rule.period
        elif rule.reach and ends_a_hit:
            yield group, max(0, length - rule.reach * rule.size)
        elif group.is_full and length % rule.size == 0:
            yield group, 0


# On slower media


def offload_rules(layout: Layout, medium: int) -> MediumRules:
    """Return the rules of vLLM's offloading. A hit may end inside any chunk but a mamba group's."""
    groups = layout.groups
    rules = [_offload_rule(group, chunk_size(group, groups, medium)) for group in groups]
    sizes = [rule.size for rule in rules]
    states = [rule.size for rule, group in zip(rules, groups, strict=True) if group.is_mamba]
    step = math.lcm(*states) if states else math.gcd(*sizes)
    unmatched = layout.margin if states else layout.lookahead
    least_gain = max([rule.size for rule in rules if rule.reach] or sizes)
    return MediumRules(medium, _full_first(rules), step, least_gain, unmatched, 1)


def chunk_size(group: Group, groups: Sequence[Group], medium: int) -> int:
    """Return the group's chunk size. Chunks have as many blocks in every group."""
    if not all(other.size and other.chunks[medium] % other.size == 0 for other in groups):
        return group.chunks[medium]
    # A sparse group alone may overstate that number.
    return group.size * math.gcd(*(other.chunks[medium] // other.size for other in groups))


def _offload_rule(group: Group, size: int) -> Rule:
    rule = Rule(group.idx, size)
    if group.is_mamba:
        return mamba_needs_the_last_state(rule)
    if group.is_chunked_local:
        return offloaded_local_attention_needs_a_whole_span(rule, group)
    if group.is_windowed:
        return offloaded_window_needs_whole_chunks(rule, group.window or 0)
    return rule


def offloaded_window_needs_whole_chunks(rule: Rule, window: int) -> Rule:
    reach = math.ceil(window / rule.size)
    return rule._replace(reach=reach, slack=reach * rule.size - (window - 1))


def offloaded_local_attention_needs_a_whole_span(rule: Rule, group: Group) -> Rule:
    return rule._replace(reach=math.ceil((group.declared.attention_chunk_size or 0) / rule.size))


def own_chunks_serve_every_group(layout: Layout, pool: Pool) -> MediumRules:
    """Return the rules of LMCache, which loads any gain, or of SGLang, which keeps to pages."""
    is_aligned = pool.pinned or any(group.is_mamba for group in layout.groups)
    unmatched = layout.margin if is_aligned else layout.lookahead
    return MediumRules(pool.medium, (Rule(pool.group_idx, pool.size),), pool.size, 1, unmatched, 1)


def shared_tier_plan(about: TierTopic) -> MatchPlan:
    """Return the shared tier's plan: whole chunks, in every group, short of the prompt's end."""
    size, margin = about.chunk_tokens, max(1, about.lookahead)
    rules = _full_first(Rule(idx, size, reach) for idx, reach in enumerate(about.windows))
    media = (MediumRules(medium, rules, size, 1, margin, margin) for medium in (CPU, STORAGE))
    return MatchPlan(about.lookahead, tuple(media))


def without_an_unused_disk(plan: MatchPlan, pools: Sequence[Pool]) -> MatchPlan:
    """Return a shared tier's plan, less its disk if no event has shown one."""
    used = {CPU, *(pool.medium for pool in pools)}
    return plan._replace(media=tuple(rules for rules in plan.media if rules.medium in used))


def _full_first(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    """Sort full groups first: the answer is the same, but their first miss ends the search."""
    return tuple(sorted(rules, key=lambda rule: (bool(rule.reach or rule.period), rule)))

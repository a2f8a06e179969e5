"""The engine's rules for a hit, as data for the native fold. One function a rule."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...decoder.topic import TierTopic
from .layout import CPU, GPU, Group, Lane, Layout

ANY = 2**31  # tokens; more than a prompt has


class Rule(NamedTuple):
    """What one group must hold to serve a prefix. With no reach and no period: every block."""

    group_idx: int
    size: int  # tokens in a block, in a part of one, or in a slower tier's chunk
    reach: int = 0  # only this many last blocks are needed
    period: int = 0  # only the blocks since the last multiple of this many tokens are needed
    spare: int = 0  # blocks needed past the end of the hit
    parts: int = 1  # in a whole block; a hit may end in the block after the last whole one
    slack: int = ANY  # a hit that ends more tokens before its chunk does needs one chunk more


class Tier(NamedTuple):
    medium: int
    rules: tuple[Rule, ...]
    step: int  # a match is a multiple of this
    least_gain: int  # over the hit on faster media; less is none. Full groups need a chunk too
    unmatched: int  # tokens at the prompt's end that no match reaches
    unserved: int  # tokens at the prompt's end that are computed even if they match


class Plan(NamedTuple):
    """How to look a prompt up on one publisher: its tiers, fastest first."""

    lookahead: int = 0
    tiers: tuple[Tier, ...] = ()


def plan(layout: Layout) -> Plan:
    groups = layout.groups
    if a_full_group_is_yet_to_show(groups):
        return Plan()
    tiers = [gpu_tier(layout)] if groups and all(group.size for group in groups) else []
    for medium in sorted({m for group in groups for m in group.chunks} | set(layout.alone)):
        if medium in layout.alone:
            tiers.append(own_chunks_serve_every_group(layout, layout.alone[medium]))
        elif all(medium in group.chunks for group in groups):
            tiers.append(offload_tier(layout, medium))
    return Plan(layout.lookahead, tuple(filter(its_blocks_fit_a_prompt, tiers)))


def a_full_group_is_yet_to_show(groups: Sequence[Group]) -> bool:
    """Window or mamba groups make a model by themselves only if their numbers leave no gap."""
    has_gap = any(group.idx >= len(groups) for group in groups)
    return has_gap and not any(group.is_full for group in groups)


def its_blocks_fit_a_prompt(tier: Tier) -> bool:
    return all(0 < rule.size < ANY for rule in tier.rules)


# On the GPU


def gpu_tier(layout: Layout) -> Tier:
    part = hits_may_end_on_parts(layout.groups)
    rules = _full_first(
        with_dropped_block(in_parts(_gpu_rule(group), part), group) for group in layout.groups
    )
    step = math.lcm(*(rule.size for rule in rules))
    return Tier(GPU, rules, step, 1, layout.margin, layout.margin)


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
    """The size of a part, if a mamba group's blocks are larger and every window's are of it."""
    by_trust = sorted(groups, key=lambda group: not group.is_mamba)
    part = next((group.part for group in by_trust if group.part), None)
    if not part or not any(group.is_mamba and group.size > part for group in groups):
        return None
    fits = (g.size % part == 0 if g.is_full or g.is_mamba else g.size == part for g in groups)
    return part if all(fits) else None


def in_parts(rule: Rule, part: int | None) -> Rule:
    if not part:
        return rule
    return rule._replace(size=part, parts=1 if rule.reach else rule.size // part)


def with_dropped_block(rule: Rule, group: Group) -> Rule:
    """EAGLE and MTP, up to vLLM 0.32, match one block more and then recompute it."""
    if not group.declared.drop_last_block:
        return rule
    return rule._replace(spare=1, reach=rule.reach and rule.reach + 1)


def held_by_a_request(layout: Layout, length: int) -> Iterator[tuple[Group, int]]:
    """What a request that goes on from a hit of this length holds: groups, and from which token."""
    groups = [group for group in layout.groups if group.size]
    if len(groups) > 1 and not any(group.size_is_sure for group in groups):
        return  # all stores so far may have been of partial blocks, whose parents are not held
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


def offload_tier(layout: Layout, medium: int) -> Tier:
    """A hit may end inside one group's chunk, but mamba has a state only at the end of its own."""
    groups = layout.groups
    rules = [_offload_rule(group, chunk_size(group, groups, medium)) for group in groups]
    sizes = [rule.size for rule in rules]
    states = [rule.size for rule, group in zip(rules, groups, strict=True) if group.is_mamba]
    step = math.lcm(*states) if states else math.gcd(*sizes)
    unmatched = layout.margin if states else layout.lookahead
    least_gain = max([rule.size for rule in rules if rule.reach] or sizes)
    return Tier(medium, _full_first(rules), step, least_gain, unmatched, 1)


def chunk_size(group: Group, groups: Sequence[Group], medium: int) -> int:
    """Chunks are of as many blocks in every group, which a sparse group alone may overstate."""
    if not all(other.size and other.chunks[medium] % other.size == 0 for other in groups):
        return group.chunks[medium]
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


def own_chunks_serve_every_group(layout: Layout, lane: Lane) -> Tier:
    """LMCache loads any gain, up to the whole prompt. SGLang's host tier keeps to pages."""
    is_aligned = lane.pinned or any(group.is_mamba for group in layout.groups)
    unmatched = layout.margin if is_aligned else layout.lookahead
    return Tier(lane.medium, (Rule(lane.group_idx, lane.size),), lane.size, 1, unmatched, 1)


def shared_tier_plan(about: TierTopic) -> Plan:
    """kvfold's own tier says its rule: whole chunks, in every group, short of the prompt's end."""
    size, margin = about.chunk_tokens, max(1, about.lookahead)
    rules = _full_first(Rule(idx, size, reach) for idx, reach in enumerate(about.windows))
    return Plan(about.lookahead, (Tier(CPU, rules, size, 1, margin, margin),))


def _full_first(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    """Order changes no answer, but a full group ends the search at its first missing block."""
    return tuple(sorted(rules, key=lambda rule: (bool(rule.reach or rule.period), rule)))

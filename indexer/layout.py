"""The engine's rules for a hit, as data for the native fold. One function a rule.

When in doubt, predict less: a group of a kind that we do not know, or whose window we were not
told, is held to the strictest rule, that of full attention.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..config import GroupConfig

GPU = 0  # media are numbered in the order of decoder.Medium
WINDOW_KINDS = ("sliding_window", "sliding_window_mla")


class Rule(NamedTuple):
    """What one group must hold to serve a prefix. With no reach and no period: every block."""

    group_idx: int
    size: int  # tokens in a block, or in a slower tier's chunk
    reach: int = 0  # only this many last blocks are needed
    period: int = 0  # only the blocks since the last multiple of this many tokens are needed
    spare: int = 0  # blocks needed past the end of the hit


class Tier(NamedTuple):
    medium: int
    rules: tuple[Rule, ...]
    whole_prompt: bool = False  # whether the prompt's last token can be part of a match


@dataclass
class Group:
    """One KV-cache group: what its events showed, and what was declared."""

    declared: GroupConfig
    kind: str | None = None
    window: int | None = None
    sizes: dict[int, int] = field(default_factory=dict)  # by medium


def merge_groups(
    lanes: Iterable[tuple[int, int, int, str, int]], declared: Sequence[GroupConfig]
) -> list[Group]:
    """Combine `Ledger.layout()` with the declarations. Events overrule only the block size."""
    groups = {config.group_idx: Group(config) for config in declared}
    for group_idx, medium, size, kind, window in sorted(lanes):
        if size or kind:  # with a kind alone, it is known to exist and cannot serve yet
            group = groups.setdefault(group_idx, Group(GroupConfig(group_idx=group_idx)))
            group.kind, group.window = group.kind or kind, group.window or window
            if size:
                group.sizes[medium] = size
    for group in groups.values():
        group.window = group.declared.sliding_window or group.window
        implied = "sliding_window" if group.declared.sliding_window else None
        group.kind = group.declared.kind or group.kind or implied
    return list(groups.values())


def tiers(groups: Sequence[Group]) -> tuple[Tier, ...]:
    """A tier for each medium that every group has used, fastest first."""
    media = sorted({medium for group in groups for medium in group.sizes})
    return tuple(
        _gpu_tier(groups) if medium == GPU else _offload_tier(groups, medium)
        for medium in media
        if all(medium in group.sizes for group in groups)
    )


def _gpu_tier(groups: Sequence[Group]) -> Tier:
    rules = (_with_dropped_block(_gpu_rule(group), group) for group in groups)
    return Tier(GPU, _cheapest_first(rules))


def _gpu_rule(group: Group) -> Rule:
    rule = Rule(group.declared.group_idx, group.sizes[GPU])
    if group.kind == "mamba":
        return mamba_needs_the_last_state(rule)
    if group.kind == "chunked_local_attention":
        return chunked_local_needs_its_current_chunk(rule, group.declared.attention_chunk_size)
    if group.kind in WINDOW_KINDS and group.window:
        return window_needs_its_last_blocks(rule, group.window)
    return rule


def mamba_needs_the_last_state(rule: Rule) -> Rule:
    return rule._replace(reach=1)


def chunked_local_needs_its_current_chunk(rule: Rule, chunk_size: int | None) -> Rule:
    return rule._replace(period=chunk_size or 0)


def window_needs_its_last_blocks(rule: Rule, window: int) -> Rule:
    # The window includes the token being computed.
    return rule._replace(reach=max(1, math.ceil((window - 1) / rule.size)))


def _with_dropped_block(rule: Rule, group: Group) -> Rule:
    """EAGLE and MTP, up to vLLM 0.32, match one block more and then recompute it."""
    if not group.declared.drop_last_block:
        return rule
    return rule._replace(spare=1, reach=rule.reach and rule.reach + 1)


def _offload_tier(groups: Sequence[Group], medium: int) -> Tier:
    rules = _cheapest_first(_offload_rule(group, groups, medium) for group in groups)
    return Tier(medium, rules, whole_prompt=not any(rule.reach for rule in rules))


def _offload_rule(group: Group, groups: Sequence[Group], medium: int) -> Rule:
    # Groups of one block size have one chunk size, which a sparse group alone may overstate.
    alike = (other for other in groups if other.sizes.get(GPU) == group.sizes.get(GPU))
    rule = Rule(group.declared.group_idx, math.gcd(*(other.sizes[medium] for other in alike)))
    if group.kind == "mamba":
        return mamba_needs_the_last_state(rule)
    if group.kind in WINDOW_KINDS and group.window:
        return offloaded_window_needs_whole_chunks(rule, group.window)
    return rule


def offloaded_window_needs_whole_chunks(rule: Rule, window: int) -> Rule:
    return rule._replace(reach=math.ceil(window / rule.size))


def _cheapest_first(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    """Order changes no answer, but a full group ends the search at its first missing block."""
    return tuple(sorted(rules, key=lambda rule: (bool(rule.reach or rule.period), rule)))

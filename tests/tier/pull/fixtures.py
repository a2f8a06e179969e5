"""Fixtures for any module that has a fixture `network`."""

import contextlib
from typing import NamedTuple

import pytest

from tests.tier.pull.rig import PullTier, pull_at_last, pull_tier
from tests.tier.rig import Engine, namespace, text


class Pair(NamedTuple):
    source: PullTier
    writer: Engine
    puller: PullTier
    reader: Engine


@pytest.fixture
def start_pair(stack, network, tmp_path_factory):
    def start(space=None, is_measured=True, **options):
        """`options` are the puller's."""
        parts = []
        for node, own in enumerate(({}, options)):
            folder = tmp_path_factory.mktemp("t")
            tier = stack.enter_context(pull_tier(folder, network, node, **own))
            engine = Engine(tier.address, space or namespace(), timeout_s=15)
            parts += tier, stack.enter_context(contextlib.closing(engine))
        pair = Pair(*parts)
        if is_measured:
            assert pair.writer.store(text(99))
            pull_at_last(pair.reader, pair.source, text(99))
        return pair

    return start


@pytest.fixture
def pair(start_pair):
    return start_pair()

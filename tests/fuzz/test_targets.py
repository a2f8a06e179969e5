import pytest

from tests.fuzz.node import PROMPTS, SIZES
from tests.fuzz.targets import TARGETS, inputs
from tests.samples import DATA


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_and_every_finding_pass(name):
    target, _ = TARGETS[name]
    assert inputs(name)
    for data in inputs(name):
        target(data)


def test_every_finding_has_its_target():
    assert {file.name.partition("-")[0] for file in DATA.glob("findings/*")} <= set(TARGETS)


def test_the_writers_seeds_reach_the_cap():
    target, seeds = TARGETS["writer"]
    assert sum(map(bool, map(target, seeds()))) >= len(seeds()) // 4


def test_undamaged_files_and_true_messages_get_as_far_as_a_hit():
    whole = [prompt.chunks for prompt in PROMPTS]
    assert TARGETS["disk"][0](inputs("disk")[0]) == whole
    assert TARGETS["pull"][0](inputs("pull")[0]) == whole
    assert TARGETS["peer"][0](inputs("peer")[0]) == 2 * whole[0] * sum(SIZES)

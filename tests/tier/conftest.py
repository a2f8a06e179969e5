import contextlib

import pytest

from tests.tier.process import RankProcess
from tests.tier.rig import Engine, namespace, running_tier


@pytest.fixture(params=["shm", "inline"])
def transport(request):
    return request.param


@pytest.fixture
def start_tier(stack, tmp_path_factory):
    def start(*arguments, **options):
        folder = tmp_path_factory.mktemp("t")  # short, for a socket's path
        return stack.enter_context(running_tier(folder, *arguments, **options))

    return start


@pytest.fixture
def tier(start_tier, transport):
    return start_tier(transport)


@pytest.fixture
def start_engine(stack):
    def start(tier, space=None, timeout_s=15, **options):
        engine = Engine(tier.address, space or namespace(), timeout_s=timeout_s, **options)
        return stack.enter_context(contextlib.closing(engine))

    return start


@pytest.fixture
def start_rank(stack):
    def start(tier, rank=0, **options):
        process = RankProcess(tier.address, rank, **options)
        stack.callback(lambda: process.process.returncode or process.kill())
        return process

    return start

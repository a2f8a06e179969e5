"""Engines and servers that die, freeze and come back."""

import logging
import os
import signal
from pathlib import Path

import pytest

from tests.servers import wait_until
from tests.tier.rig import Tier, text


def pools_mapped(pid="self"):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:kvfold-tier")


def test_killed_engines_are_let_go_and_others_are_served_throughout(tier, start_engine, start_rank):
    engine, idle, reading = start_engine(tier), start_rank(tier), start_rank(tier, 1)
    assert engine.store(text(1))
    reading.begin("load", 1)
    assert (len(tier.clients()), tier.status().leases) == (4, 1)
    idle.kill()
    reading.kill()

    def are_gone():
        assert engine.load(text(1))
        return len(tier.clients()) == 2

    wait_until(are_gone, 30)
    assert tier.status().leases == 0
    replacement = start_rank(tier)
    replacement.begin("load", 1)
    assert replacement.finish()


def test_engines_go_on_without_a_killed_server_and_find_the_next(tier, start_engine):
    engine = start_engine(tier, timeout_s=2)
    assert engine.store(text(1))
    tier.kill()
    assert (engine.hit(text(1)), engine.load(text(1)), engine.store(text(2))) == (0, False, False)
    wait_until(lambda: not pools_mapped())
    tier.start()
    wait_until(engine.is_connected)
    assert engine.hit(text(1)) == 0
    assert engine.store(text(1))
    assert engine.load(text(1))


def test_a_frozen_server_is_waited_for_once_and_used_again_when_it_thaws(tier, start_engine):
    engine = start_engine(tier, timeout_s=2)
    assert engine.store(text(1))
    tier.process.send_signal(signal.SIGSTOP)
    assert (engine.hit(text(1)), engine.store(text(2))) == (0, False)
    assert not any(client.transport for client in engine.clients)
    assert not any(engine.hit(text(1)) for _ in range(1000))
    tier.process.send_signal(signal.SIGCONT)
    wait_until(engine.is_connected)
    assert engine.load(text(1))
    assert engine.store(text(2))


def test_a_copy_that_outlives_its_server_is_a_miss_and_spoils_nothing(
    tier, start_engine, start_rank
):
    writer = start_rank(tier)
    writer.begin("store", 1)
    tier.kill()
    engine = start_engine(tier.start())
    assert engine.store(text(2))
    assert not writer.finish()
    assert engine.load(text(2))


def test_an_engine_may_start_before_its_server(stack, tmp_path_factory, transport, start_engine):
    tier = Tier(tmp_path_factory.mktemp("t"), transport)
    engine = start_engine(tier, timeout_s=1)
    assert not engine.store(text(1))
    stack.callback(tier.start().kill)
    wait_until(lambda: engine.store(text(1)))


def test_both_sides_say_which_transport_is_in_use(tier, start_engine, caplog):
    with caplog.at_level(logging.INFO):
        start_engine(tier)
    for said in (caplog.text, tier.log.read_text()):
        assert f"transport: {tier.transport}" in said
        assert ("only an ipc:// address can share memory" in said) == (tier.transport == "inline")


def test_an_engine_that_cannot_get_the_pool_goes_inline_and_says_why(
    start_tier, start_engine, caplog
):
    tier = start_tier()
    sharing = start_engine(tier)
    Path(tier.address.removeprefix("ipc://") + ".pool").unlink()  # as if only one were mounted
    with caplog.at_level(logging.INFO):
        apart = start_engine(tier)
    assert "transport: inline, as the pool cannot be had from" in caplog.text
    assert apart.store(text(1))
    assert sharing.load(text(1))


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL])
def test_ten_restarts_leave_no_segment_behind(start_tier, start_engine, end):
    before = set(os.listdir("/dev/shm"))  # noqa: PTH208
    tier = start_tier()
    engine = start_engine(tier, timeout_s=2)
    for _ in range(10):
        wait_until(lambda: engine.store(text(1)))
        assert pools_mapped() == 2  # one for each rank
        tier.process.send_signal(end)
        assert tier.process.wait(15) == (0 if end == signal.SIGTERM else -end)
        assert len(list(tier.log.parent.iterdir())) == (1 if end == signal.SIGTERM else 3)
        wait_until(lambda: not pools_mapped())
        tier.start()
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "kvfold" in name]  # noqa: PTH208


def test_a_clear_that_the_server_missed_is_made_up_before_any_lookup(tier, start_engine):
    engine = start_engine(tier, timeout_s=2)
    assert engine.store(text(1))
    tier.process.send_signal(signal.SIGSTOP)
    assert engine.hit(text(1)) == 0
    assert not engine.clients[0].clear()
    tier.process.send_signal(signal.SIGCONT)
    wait_until(engine.is_connected)
    assert engine.hit(text(1)) == 0
    assert engine.store(text(1))
    assert engine.hit(text(1))

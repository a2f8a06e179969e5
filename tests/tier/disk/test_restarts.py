"""What the disk serves and announces after the pool has lost it, and what a reset takes away."""

import shutil
import signal
from pathlib import Path

import httpx

from tests.ports import free_ports
from tests.servers import run_kvfold, wait_until
from tests.tier.disk.rig import FOR_EVER, MIB, fetch, served
from tests.tier.rig import namespace, text
from tests.tier.test_routing import using

SAMPLE = Path(__file__).parents[2] / "data/tier-disk/v1"


def test_a_killed_tier_serves_what_it_had_and_the_gateway_predicts_it(
    new_tier, start_engine, start_gateway, a
):
    (port,), tier = free_ports(1), new_tier()
    tier.command += ["--metrics", f"127.0.0.1:{port}"]
    engine, gateway = start_engine(tier.start()), start_gateway(using(tier, a))
    long, adapted = text(1, chunks=8), text(2, lora="sql", salt="s")
    assert engine.store(long)
    assert engine.store(adapted)
    tier.settle()
    tier.restart(engine)
    assert engine.hit(long) == 0
    wait_until(lambda: gateway.hits(long.tokens) == {"a": 256})
    assert (served(engine, long), served(engine, adapted), fetch(engine, text(2))) == (8, 4, 0)

    # A hit needs all of the full group, two chunks of the window, and one mamba state.
    needed = 2 * ((8 + 2) * 16384 + 8192) + 2 * ((4 + 2) * 16384 + 8192)
    page = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    assert f"kvfold_tier_disk_read_bytes_total {float(needed)}" in page
    assert "kvfold_tier_disk_fetches_total 2.0" in page
    said = run_kvfold("tier", "status", "--listen", tier.address).stdout
    assert "of 16.0MiB used, 12 chunks in 2 files" in said

    assert served(engine, text(1, chunks=3)) == 3  # its window and its state were not needed before
    assert {file.stat().st_mode & 0o777 for file in tier.files()} == {0o600}
    assert {folder.stat().st_mode & 0o777 for folder in (tier.disk, tier.own)} == {0o700}


def test_evictions_keep_the_size_take_the_least_used_and_are_announced(
    new_tier, start_engine, start_gateway, a
):
    tier = new_tier("inline", size=MIB, disk_size=2 * MIB).start()
    engine, gateway = start_engine(tier), start_gateway(using(tier, a))
    for seeds in ([0, 1], [2, 3], [4, 5], [6, 7]):
        assert all(engine.store(text(seed)) for seed in seeds)
        tier.settle()
        tier.wait_until_recovered()
        fetch(engine, text(0), own=128)  # the engine has it, but it counts as a use
    assert MIB < sum(file.stat().st_size for file in tier.files()) <= 2 * MIB
    wait_until(lambda: [gateway.hits(text(n).tokens) for n in (0, 1)] == [{"a": 128}, {}])
    assert engine.hit(text(0)) < 4
    assert (served(engine, text(0)), fetch(engine, text(1))) == (4, 0)

    tier.command[tier.command.index("--disk-size") + 1] = str(MIB)
    engine.close()
    tier.restart()
    wait_until(lambda: tier.status().disk.used_bytes <= MIB)
    assert sum(file.stat().st_size for file in tier.files()) <= MIB
    assert served(start_engine(tier), text(7)) == 4


def test_a_reset_deletes_only_its_namespace_and_holds_across_a_crash(
    tier, start_engine, start_gateway, a
):
    engine, other = start_engine(tier), start_engine(tier, namespace(model="n"))
    gateway = start_gateway(using(tier, a))
    assert engine.store(text(1))
    assert other.store(text(1))
    tier.settle()
    wait_until(lambda: gateway.hits(text(1).tokens))
    tier.delay(unlink=FOR_EVER)
    assert engine.clients[0].clear()
    wait_until(lambda: not gateway.hits(text(1).tokens))
    assert (fetch(engine, text(1)), len(tier.files())) == (0, 2)
    engine.close()  # so that it cannot repeat the reset
    wait_until(lambda: tier.files("reset"))
    tier.kill()
    tier.delay()
    tier.restart(other)
    assert (fetch(start_engine(tier), text(1)), served(other, text(1))) == (0, 4)
    assert [file.name[:32] for file in tier.own.iterdir()] == [other.ranks[0].space.digest]


def test_a_reset_that_a_hung_disk_never_took_is_repeated_to_the_next_server(tier, start_engine):
    engine = start_engine(tier)
    assert engine.store(text(1))
    tier.settle()
    tier.delay(open=FOR_EVER, unlink=FOR_EVER)
    assert engine.clients[0].clear()
    tier.process.send_signal(signal.SIGTERM)
    assert tier.process.wait(15) == 0
    assert (len(tier.files()), tier.files("reset")) == (1, [])
    tier.delay()
    tier.restart(engine)
    assert fetch(engine, text(1)) == 0
    wait_until(lambda: not list(tier.own.iterdir()))


def test_files_of_format_version_1_are_served(new_tier, start_engine):
    tier = new_tier()
    shutil.copytree(SAMPLE, tier.own)
    tier.start().wait_until_recovered()
    assert served(start_engine(tier), text(1, chunks=2, lora="sql", salt="s")) == 2
    assert tier.own.stat().st_mode & 0o777 == 0o700

"""Disks that are corrupt, full, slow, hung or shared."""

import contextlib
import os
import random
import subprocess
from pathlib import Path

import pytest
import typer

from kvfold import cli
from kvfold.config import ConfigError
from kvfold.tier import protocol as p
from kvfold.tier.disk.folder import Folder
from kvfold.tier.planner import Planner, Progress
from kvfold.tier.rates import Prefill
from tests.servers import wait_until
from tests.tier.disk.rig import FOR_EVER, MIB, begin_fetch, fetch, flip, load, served
from tests.tier.rig import FULL, namespace, text

PLAIN = namespace([FULL], ranks=1)
SOAK_KILLS = 2


def mounting(tier, options):
    """Give the tier a file system of its own, and return the path by which others reach it."""
    tier.disk.mkdir()
    script = f'mount {options} none {tier.disk} && exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*inside, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a file system in a namespace")
    tier.command[:0] = inside
    return Path(f"/proc/{tier.start().process.pid}/root{tier.disk}")


def test_a_bad_file_is_a_miss_and_what_is_not_the_tiers_stays(tier, start_engine):
    engine = start_engine(tier, PLAIN)
    assert all(engine.store(text(seed)) for seed in range(10))
    tier.settle()
    tier.kill()
    files = tier.files()
    flip(files[0], -1)  # in a part
    flip(files[1], 200)  # in the header
    flip(files[2], 8)  # in the version
    os.truncate(files[3], files[3].stat().st_size - 4096)
    files[4].write_bytes(bytes(files[4].stat().st_size))  # as a power cut can leave it
    files[5].write_bytes(b"")
    files[6].rename(files[6].with_suffix(".tmp"))
    files[7].rename(files[7].with_name("0" * 32 + files[7].name[32:]))
    strangers = [tier.disk / files[0].name, tier.own / "notes.kv", tier.own / "a.tmp"]
    for file in strangers:
        file.write_text("mine")
    strangers.append(files[0].with_name(f"{PLAIN.digest}-{99:016x}.kv"))
    strangers[-1].symlink_to(strangers[0])
    tier.restart(engine)
    files[8].write_bytes(files[9].read_bytes())  # another prompt's, while the tier runs

    assert [served(engine, text(seed)) for seed in range(10)] == [0] * 9 + [4]
    wait_until(lambda: set(tier.own.iterdir()) == {files[9], *strangers[1:]})
    assert tier.status().disk.counters.bad_files == 8
    assert [file.read_text() for file in strangers] == ["mine"] * 4


def test_a_hung_disk_holds_up_one_request_once_and_no_call(tier, start_engine):
    engine = start_engine(tier, PLAIN)
    assert all(engine.store(text(seed)) for seed in (1, 2))
    tier.settle()
    tier.restart(engine)
    planner, progress = Planner(engine.clients[0]), Progress(text(1))
    assert planner.match(progress, 0) == 0  # it has not timed a prefill yet
    planner.prefill_rate.add(Prefill(0, 256, 256), 2)  # so 128 tokens take a second
    tier.delay(preadv=FOR_EVER, pwritev=FOR_EVER)
    assert planner.match(progress, 0) is None
    assert engine.store(text(3))
    assert engine.load(text(3))
    wait_until(lambda: planner.match(progress, 0) == 0)
    assert planner.match(Progress(text(2)), 0) == 0
    assert tier.status().fetches == p.FetchCounters(fetches=1, declined_fetches=1, late_reads=1)

    # The read still has its slots, and fills them late. That must spoil nothing stored since.
    assert all(engine.store(text(seed)) for seed in range(10, 50))
    tier.delay()
    wait_until(lambda: not tier.status().disk.read_queue_bytes)
    assert all(engine.load(text(seed)) for seed in range(20, 50))
    progress = Progress(text(2))
    assert wait_until(lambda: planner.match(progress, 0), 30) == 128
    assert engine.load(text(2))


def test_a_slow_disk_serves_only_a_slower_engine_until_it_is_quick_again(tier, start_engine):
    engine = start_engine(tier, PLAIN)
    assert all(engine.store(text(seed)) for seed in (1, 2))
    tier.settle()
    tier.delay(preadv=0.6)
    tier.restart(engine)
    quick = 128 / 0.25  # tokens a second
    assert begin_fetch(engine, text(1), quick) == p.Found(0, 0)
    tier.delay(preadv=FOR_EVER)
    waits = [begin_fetch(engine, text(2)) for _ in range(2)]
    tier.delay(preadv=0.6)
    assert ([type(each) for each in waits], tier.status().fetches.fetches) == ([p.Wait] * 2, 1)
    assert served(engine, text(2)) == 4
    assert tier.status().disk.counters.read_bytes == 4 * 16384
    tier.delay()
    assert wait_until(lambda: fetch(engine, text(1), tokens_per_s=quick), 30) == 4


def test_a_chunk_that_leaves_the_pool_while_it_is_written_is_not_kept(tier, start_engine):
    engine = start_engine(tier, PLAIN)
    tier.delay(pwritev=FOR_EVER)
    assert engine.store(text(1))
    (aside,) = wait_until(lambda: tier.files("tmp"))
    assert all(engine.store(text(seed)) for seed in range(10, 50))
    assert engine.hit(text(1)) == 0
    tier.delay()
    tier.settle()
    tier.wait_until_recovered()
    assert not list(tier.own.glob(f"{aside.stem}.*"))
    assert (fetch(engine, text(1)), tier.status().disk.counters.bad_files) == (0, 0)


def test_a_full_disk_fails_no_store_and_new_chunks_still_replace_old_ones(new_tier, start_engine):
    tier = new_tier(size=MIB, disk_size=4 * MIB)
    disk, engine = mounting(tier, "-t tmpfs -o size=4m"), start_engine(tier, PLAIN)
    assert engine.store(text(1))
    tier.settle()
    with pytest.raises(OSError, match="No space left"):
        (disk / "ballast").write_bytes(bytes(4 * MIB))
    assert engine.store(text(2))
    wait_until(lambda: tier.status().disk.counters.write_errors)
    assert "No space left on device" in tier.log.read_text()
    assert engine.load(text(2))
    assert engine.store(text(3))
    tier.settle()
    counters = tier.status().disk.counters
    assert (counters.write_errors, counters.evicted_files, counters.dropped_chunks) == (1, 1, 4)
    assert [file.suffix for file in (disk / tier.own.name).iterdir()] == [".kv"]


def test_writes_stop_at_the_budget_also_where_o_direct_is_refused(new_tier, start_engine):
    tier = new_tier(size=MIB, writes="1MiB")
    mounting(tier, "-t ramfs")
    engine = start_engine(tier, PLAIN)
    assert all(engine.store(text(seed, chunks=16)) for seed in range(4))
    wait_until(lambda: not tier.status().disk.write_budget_bytes)
    tier.settle()
    assert all(engine.store(text(seed, chunks=16)) for seed in range(4, 8))
    tier.wait_until_recovered()
    assert (engine.hit(text(0)), served(engine, text(0, chunks=16))) == (0, 16)
    disk = tier.status().disk
    assert (disk.files, disk.counters.dropped_chunks) == (4, 16)
    assert "refuses O_DIRECT" in tier.log.read_text()


def test_bad_flags_are_refused(tmp_path, tmp_path_factory):
    listen = f"--listen=ipc://{tmp_path_factory.mktemp('t')}/tier"
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "kvfold-tier").symlink_to(tmp_path)
    Folder(tmp_path / "taken")
    for flags, complaint in [
        (f"--disk {tmp_path}/taken --disk-size 1MiB", f"another tier is using {tmp_path}/taken"),
        ("--disk= --disk-size 1MiB", "needs a folder's path"),
        (f"--disk {__file__} --disk-size 1MiB", "cannot use"),
        (f"--disk {tmp_path} --disk-size 1MiB --disk-writes-per-day 0", "'0' is not a size"),
        (f"--disk {tmp_path}", "--disk needs --disk-size"),
        ("--disk-size 1MiB", "need --disk"),
        (f"--disk {tmp_path} --disk-size lots", "'lots' is not a size"),
        (f"--disk {tmp_path} --disk-size 900PiB", "give a smaller one"),
        (f"--disk {tmp_path}/linked --disk-size 1MiB", "cannot use"),
    ]:
        with pytest.raises((ConfigError, typer.BadParameter), match=complaint):
            cli.app(["tier", "--size=1MiB", listen, *flags.split()], standalone_mode=False)


def size_of(folder):
    total = 0
    for file in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def test_a_soak_with_kills_a_full_disk_and_flipped_bits_serves_no_wrong_byte(
    new_tier, start_engine
):
    dice, tier = random.Random(1), new_tier(size=MIB, disk_size=2 * MIB).start()
    engine, hits, read, bad = start_engine(tier), 0, 0, 0
    for turn in range(SOAK_KILLS):
        for step in range(40):
            prompt = text(dice.randrange(14), chunks=dice.randint(1, 4))
            hit = fetch(engine, prompt)
            assert load(engine, prompt, hit)
            assert engine.store(prompt)
            hits += hit
            if step % 20 == 9:
                tier.settle()
                tier.wait_until_recovered()
                for file in dice.sample(tier.files(), 2):
                    with contextlib.suppress(FileNotFoundError):  # it was bad already
                        flip(file, dice.randrange(file.stat().st_size))
            if step == 35 and turn % 2:
                tier.delay(is_full=True)
                assert engine.store(text(dice.randrange(100, 1000)))
                wait_until(lambda: tier.status().disk.counters.write_errors)
                tier.delay()
            assert size_of(tier.own) <= 2 * MIB
        tier.delay(rename=FOR_EVER)  # so that it dies in the middle of a write
        assert engine.store(text(dice.randrange(100, 1000)))
        wait_until(lambda: tier.files("tmp"))
        counters = tier.status().disk.counters
        read, bad = read + counters.read_bytes, bad + counters.bad_files
        tier.kill()
        tier.delay()
        tier.restart(engine)
    assert (hits > 50, read > MIB, bad > 0) == (True, True, True)

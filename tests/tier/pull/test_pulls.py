"""What is pulled, from whom, and what a peer may do."""

import contextlib
import os
import signal
import socket
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest

from kvfold.tier import protocol as p
from kvfold.tier.access import SharedKey
from kvfold.tier.connection import Connection
from kvfold.tier.metrics import TierCollector
from kvfold.tier.pull.pulls import MAX_PEERS
from kvfold.tier.pull.settings import PullSettings
from kvfold.tier.pull.slots import copies
from tests.servers import run_kvfold, wait_until
from tests.tier.pull.rig import begin_pull, finish_pull, pull, pull_at_last
from tests.tier.pull.test_faults import PART, bytes_of
from tests.tier.rig import CHUNK, FULL, SECRET, WINDOW, Engine, namespace, registration, text


@pytest.mark.parametrize(
    "space", [namespace([FULL], 1), namespace([FULL], 4, mla=True), namespace([WINDOW])]
)
def test_other_layouts_are_pulled(start_pair, space):
    source, writer, _, reader = start_pair(space)
    assert writer.store(text(1, 9))
    assert pull(reader, source, text(1, 12)) == 9


def test_only_what_the_pool_lacks_is_pulled_and_once_for_all_who_wait(pair):
    source, writer, puller, reader = pair
    before = puller.pulls()
    prompt = text(1, 10)
    assert writer.store(prompt)
    assert reader.store(prompt, stop=4)
    assert begin_pull(reader, source, prompt, own=10 * CHUNK) == p.Found(4, 4)
    assert begin_pull(reader, source, prompt, tokens_per_s=0) == p.Found(4, 4)
    puller.set(hold=True)
    first = begin_pull(reader, source, prompt)
    puller.wait_until_held()
    second = begin_pull(reader, source, prompt)
    assert pull(reader, source, text(2)) == 0  # after the second's lookup, and not behind the read
    assert reader.clients[0].is_fetching(second.number)
    puller.set()
    assert [finish_pull(reader, prompt, reply) for reply in (second, first)] == [10, 10]
    after = puller.pulls()
    assert after.counters.read_bytes - before.counters.read_bytes == bytes_of(6)
    assert after.fetches.fetches - before.fetches.fetches == 1


def test_the_disk_gives_its_share_and_keeps_what_was_pulled(start_pair, tmp_path):
    flags = ["--disk", str(tmp_path), "--disk-size", "16MiB"]
    source, writer, puller, reader = start_pair(namespace([FULL], 1), flags=flags)

    def restart():
        wait_until(lambda: not puller.status().disk.write_queue_chunks)
        puller.kill()
        reader.hit(prompt)
        puller.start()
        wait_until(lambda: puller.status().disk.read_bytes_per_second and reader.is_connected())

    prompt = text(1, 10)
    assert writer.store(prompt)
    assert reader.store(prompt, stop=4)
    restart()
    assert writer.store(text(2, 1))
    pull_at_last(reader, source, text(2, 1))
    assert pull(reader, source, prompt) == 10
    status = puller.status()
    assert (status.disk.counters.read_bytes, status.pull.counters.read_bytes) == (
        4 * PART,
        7 * PART,
    )
    restart()
    assert pull(reader, None, prompt) == 10


def test_the_first_request_waits_only_briefly_for_a_source_that_does_not_answer(start_pair):
    source, writer, puller, reader = start_pair(is_measured=False)
    writer.close()
    source.kill()
    assert pull(reader, source, text(1), tokens_per_s=4 * CHUNK / 10) == 0
    assert puller.pulls().fetches == p.FetchCounters(declined_fetches=1)  # given up, unanswered


def test_nothing_is_pulled_into_a_namespace_that_has_ended_meanwhile(pair):
    source, writer, puller, reader = pair
    assert writer.store(text(1))
    assert reader.clients[0].clear()
    before = puller.pulls().fetches.fetches
    source.process.send_signal(signal.SIGSTOP)
    assert isinstance(begin_pull(reader, source, text(1)), p.Wait)
    reader.close()
    wait_until(lambda: not puller.status().namespaces)
    source.process.send_signal(signal.SIGCONT)
    with contextlib.closing(Engine(puller.address, namespace(), timeout_s=15)) as later:
        pull_at_last(later, source, text(99))  # whose lookup follows the first
        assert later.clients[0].clear()
    assert (puller.pulls().fetches.fetches - before, puller.status().used_bytes) == (1, 0)


def test_peers_can_be_named_by_several_flags(start_pair):
    source, writer, _, reader = start_pair(is_measured=False, flags=["--pull-peers", "127.0.0.9"])
    assert writer.store(text(1))
    pull_at_last(reader, source, text(1))


def test_sources_that_never_answer_do_not_stop_pulls_from_one_that_does(start_pair, network, stack):
    source, writer, puller, reader = start_pair(flags=["--pull-peers", "127.0.1.0/24"])
    assert writer.store(text(1, 30))
    for host in (f"127.0.1.{number + 1}" for number in range(MAX_PEERS + 8)):
        stack.enter_context(socket.create_server((host, network.port)))
        begin_pull(reader, f"{host}:{network.port}", text(2))
    assert puller.pulls().peers == MAX_PEERS
    assert pull(reader, source, text(1, 30)) == 30


def test_a_source_that_is_no_peer_is_never_contacted(pair, network, stack):
    _, _, puller, reader = pair
    places = ("127.0.0.4", network.port), (network.hosts[0], 0)
    for listener in (stack.enter_context(socket.create_server(place)) for place in places):
        assert begin_pull(reader, "{}:{}".format(*listener.getsockname()), text(1)).hit == 0
        listener.settimeout(0.2)
        with pytest.raises(TimeoutError):
            listener.accept()
    assert (puller.pulls().counters.refused_sources, puller.pulls().peers) == (2, 1)


def test_only_an_ip_address_among_the_peers_with_the_fleets_port_is_a_source():
    networks = ip_network("192.0.2.0/24"), ip_network("2001:db8::/64")
    settings = PullSettings(ip_address("192.0.2.1"), 5603, networks, SharedKey(SECRET))
    for host in ("192.0.2.2", "[2001:db8::2]"):
        assert settings.endpoint_of(settings.peer_at(f"{host}:5603")) == f"tcp://{host}:5603"
    bad = "192.0.2.1:5603 192.0.2.2:5604 192.0.3.2:5603 192.0.2.2 node:5603 :5603 192.0.2.2:x"
    bad += " [::ffff:192.0.2.2]:5603 [2001:db8::2%eth0]:5603 tcp://192.0.2.2:5603 192.0.2.02:5603"
    assert [text for text in bad.split() if settings.peer_at(text)] == []


def test_a_peer_needs_the_key_and_can_neither_store_nor_clear(pair):
    source, writer, _, _ = pair
    address, space = f"tcp://{source.name}", namespace()
    lookup = p.PeerLookup(space.digest, text(99).hashes())
    for key in (None, SharedKey(b"another" * 8)):
        with pytest.raises(p.TierError), contextlib.closing(Connection(address, 0.5, key)) as peer:
            peer.exchange(lookup)
    with contextlib.closing(Connection(address, 15, SharedKey(SECRET))) as peer:
        for request in registration(space), p.Clear(), p.PrepareStore(None, [], []), p.GetStatus():
            with pytest.raises(p.TierError, match="not a message of the tier's protocol"):
                peer.exchange(request)
        assert len(peer.ask(lookup, p.PeerFound).chunks) == 4
        assert peer.ask(p.PeerLookup("other", lookup.hashes), p.PeerFound).chunks == []
        first = lookup.hashes[0]
        for parts in [(first, 6)], [(b"unknown", 0)], [(first, 2)] * 2000:
            assert peer.ask(p.PeerRetrieve(space.digest, parts), p.Done) == p.Done(False)
        assert peer.ask(p.Commit(), p.Done) == p.Done(False)
    assert writer.load(text(99))


def test_status_and_metrics_show_the_pulls(pair, network):
    _, _, puller, _ = pair
    shown = run_kvfold("tier", "status", "--listen", puller.address).stdout
    assert f"pulls: on {network.hosts[1]}, port {network.port}; 1 sources known" in shown
    assert "pulled 208.0KiB, at " in shown
    page = generate_latest(TierCollector(puller.status)).decode()
    assert f"kvfold_tier_pull_read_bytes_total {bytes_of(4)}.0\n" in page


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--pull-peers 127.0.0.2", "need --pull-listen"),
        ("--pull-listen 0.0.0.0:5603", "is not IP:PORT"),
        ("--pull-listen 127.0.0.2:5603", "needs --pull-peers"),
        ("--pull-listen tcp://127.0.0.2:5603", "needs --pull-peers"),
        ("--pull-listen 127.0.0.2:5603 --pull-peers node-2", "'node-2' does not appear"),
        ("--pull-listen 127.0.0.2:5603 --pull-peers 127.0.0.3", "needs --pull-key-file"),
    ],
)
def test_bad_flags_get_a_reason(tmp_path, flags, complaint):
    done = run_kvfold("tier", "--size=1MiB", f"--listen=ipc://{tmp_path}/t", *flags.split())
    assert (done.returncode, complaint in done.stderr) == (2, True), done.stderr


def test_the_engines_key_is_refused_as_the_peers(tmp_path):
    (tmp_path / "mooncake.py").write_text("raise ImportError")  # so that it never starts here
    (tmp_path / "key").write_bytes(SECRET)
    (tmp_path / "copy").write_bytes(SECRET + b"\n")
    flags = f"--pull-listen=127.0.0.2:5603 --pull-peers=127.0.0.3 --pull-key-file={tmp_path}/key"
    flags += f" --size=1MiB --listen=tcp://127.0.0.2:5604 --key-file={tmp_path}/copy"
    done = run_kvfold("tier", *flags.split(), env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, "needs a key of its own" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("error", "remedy"), [("ModuleNotFoundError", "kvfold[pull]"), ("ImportError", "libibverbs1")]
)
def test_a_missing_mooncake_gets_a_remedy(tmp_path, error, remedy):
    (tmp_path / "mooncake.py").write_text(f"raise {error}")
    (tmp_path / "key").write_bytes(SECRET)
    flags = f"--pull-listen=127.0.0.2:5603 --pull-peers=127.0.0.3 --pull-key-file={tmp_path}/key"
    flags += f" --size=1MiB --listen=ipc://{tmp_path}/t"
    done = run_kvfold("tier", *flags.split(), env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, remedy in done.stderr) == (2, True), done.stderr


@given(st.lists(st.integers(0, 6), max_size=5), st.randoms())
def test_slots_of_any_shape_are_copied_in_order(sizes, random):
    def scatter():
        slots, at = [], 0
        for size in sizes:
            slots.append(())
            while size:
                at, length = at + random.randint(0, 1), random.randint(1, size)
                slots[-1] += ((at, length),)
                at, size = at + length, size - length
        return slots

    def places(slots, pool):
        return [pool + at + i for slot in slots for at, length in slot for i in range(length)]

    own, theirs = scatter(), scatter()
    plan = copies(own, 1000, theirs, 2000)
    moved = [(local + i, remote + i) for local, remote, length in plan for i in range(length)]
    assert moved == list(zip(places(own, 1000), places(theirs, 2000), strict=True))
    with pytest.raises(p.TierError, match="other sizes"):
        copies([*own, ((0, 1),)], 1000, [*theirs, ((0, 2),)], 2000)

import json
import socket
import stat
from pathlib import Path
from typing import get_args

import httpx
import msgpack
import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from kvfold.tier import protocol
from kvfold.tier.pool import available_bytes
from tests.ports import free_ports
from tests.servers import run_kvfold
from tests.tier.rig import Tier, text


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("", "--size is needed"),
        ("--size lots", "'lots' is not a size"),
        ("--size 8", "'8' is not a size of 1MiB or more"),
        ("--size 900TiB", "GiB is available; give a smaller one"),
        ("--size 1Mi --replay 127.0.0.1:1", "--replay needs --events"),
        ("--size 1Mi --events nowhere", "'--events'"),
        ("--size 1Mi --events 127.0.0.1:1 --replay 127.0.0.1:1", "an address of its own"),
        ("--size 1Mi --socket-mode 777", "'777' is not 600, 660 or 666"),
        ("--size 1Mi --lease-seconds nan", "'--lease-seconds'"),
        ("--size 1Mi --events 127.0.0.1:{busy}", "Address already in use"),
        ("--size 1Mi --metrics 127.0.0.1:{busy}", "cannot serve metrics on 127.0.0.1"),
        ("--size 1Mi --listen ipc://{folder}/notes", "notes exists, and is not a socket"),
        ("--size 1Mi --listen ipc://{folder}/notes/tier", "cannot listen on"),
        ("--size 1Mi --events ipc://{folder}/./tier", "a file of its own"),
        ("--size 1Mi --events ipc://{folder}/tier.pool", "a file of its own"),
        ("--size 1Mi --listen 127.0.0.1:{busy}", "a tier on tcp:// needs --key-file"),
        ("--size 1Mi --listen 127.0.0.1:{busy} --key-file {folder}/notes", "under 32 bytes"),
        ("--size 1Mi --listen 127.0.0.1:{busy} --key-file {folder}/none", "cannot read"),
        ("--size 1Mi --key-file {folder}/notes", "--key-file is for tcp://"),
        ("--size 1Mi --listen ipc://*", "a file of its own"),
        ("--size 1Mi --listen ipc://@abstract", "must be a file's path"),
    ],
)
def test_bad_usage_gets_one_line_and_leaves_nothing(tmp_path_factory, flags, complaint):
    folder = tmp_path_factory.mktemp("t")
    (folder / "notes").write_text("mine")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = flags.format(busy=busy.getsockname()[1], folder=folder).split()
        done = run_kvfold("tier", "--listen", f"ipc://{folder}/tier", *flags)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert complaint in done.stderr
    assert [file.read_text() for file in folder.iterdir()] == ["mine"]


def test_a_container_s_limit_counts_but_its_file_cache_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr("kvfold.tier.pool._CGROUP", tmp_path)
    files = {"max": "1000", "current": "900", "stat": "anon 7\nactive_file 200\ninactive_file 30"}
    for name, content in files.items():
        (tmp_path / f"memory.{name}").write_text(content)
    assert available_bytes() == 330
    (tmp_path / "memory.max").write_text("max")
    assert available_bytes() > 1 << 20


def test_a_second_server_does_not_take_the_first_one_s_address(start_tier, start_engine):
    tier = start_tier()
    done = run_kvfold("tier", "--size", "1MiB", "--listen", tier.address)
    assert (done.returncode, "another server is listening" in done.stderr) == (2, True)
    assert start_engine(tier).store(text(1))


@pytest.mark.parametrize(
    ("flags", "modes"), [((), (0o700, 0o600)), (("--socket-mode", "660"), (0o770, 0o660))]
)
def test_its_sockets_are_private_unless_told_otherwise(stack, tmp_path_factory, flags, modes):
    tier = Tier(tmp_path_factory.mktemp("t"), flags=flags)
    folder = tier.log.parent / "new"
    tier.command += ["--listen", f"ipc://{folder}/tier"]
    stack.callback(tier.start().kill)
    found = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert found == [modes[0], modes[1], modes[1]]
    files = Path(f"/proc/{tier.process.pid}/fd").iterdir()
    pools = {file.stat().st_mode for file in files if "memfd:kvfold" in str(file.readlink())}
    assert set(map(stat.S_IMODE, pools)) == {0o600}


def test_status_and_metrics_tell_the_same(start_tier, start_engine):
    (port,) = free_ports(1)
    tier = start_tier(flags=["--metrics", f"localhost:{port}"])
    engine = start_engine(tier)
    assert engine.store(text(1))
    assert engine.hit(text(1, chunks=5)) == 4

    status = json.loads(run_kvfold("tier", "status", "--listen", tier.address, "--json").stdout)
    assert (status["used_bytes"], status["counters"]["hit_tokens"]) == (24 << 14, 128)
    assert [client["rank"] for client in status["namespaces"][0]["clients"]] == [0, 1]
    told = run_kvfold("tier", "--listen", tier.address, "status").stdout
    assert "384.0KiB of 4.0MiB used" in told
    assert "128 of 160 tokens looked up were found" in told
    assert "4 chunks of 32 tokens" in told
    assert "128 tokens held; the pool has room for 1,344" in told  # 42 chunks of 96 KiB
    assert [status["namespaces"][0][key] for key in ("tokens", "capacity_tokens")] == [128, 1344]

    page = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    samples = [each for family in text_string_to_metric_families(page) for each in family.samples]
    values = {(each.name, *each.labels.values()): each.value for each in samples}
    assert values["kvfold_tier_clients", "shm"] == 2
    assert values["kvfold_tier_used_bytes",] == status["used_bytes"]
    for name, value in status["counters"].items():
        assert values[f"kvfold_tier_{name}_total",] == value


def test_status_fails_where_no_tier_answers(tmp_path_factory):
    done = run_kvfold("tier", "status", "--listen", f"ipc://{tmp_path_factory.mktemp('t')}/tier")
    assert (done.returncode, done.stdout) == (1, "")
    assert "is `kvfold tier` running there?" in done.stderr


def test_the_messages_change_only_with_the_version():
    """A peer of the same version refuses a type that it does not know, and a longer array."""
    messages = get_args(protocol.Request | protocol.PeerRequest | protocol.Reply)
    kinds = *messages, protocol.Key, protocol.Content
    lengths = " ".join(sorted(f"{kind.__name__}:{len(kind.__struct_fields__)}" for kind in kinds))
    assert (protocol.VERSION, lengths) == (
        3,
        "Checksum:1 Clear:0 Commit:0 Content:3 Done:1 Fetch:4 Found:2 GetStatus:0 Key:2 Leased:4 "
        "Lookup:1 PeerFound:1 PeerLookup:2 PeerRetrieve:2 Ping:0 "
        "Poll:1 PrepareRetrieve:1 PrepareStore:3 Prepared:1 Refused:1 Register:9 Registered:2 "
        "Status:6 StatusWithDisk:8 Wait:2",
    )


def test_a_bad_message_gets_a_reason_and_the_server_goes_on(stack, start_tier, start_engine):
    tier = start_tier()
    dealer = stack.enter_context(zmq.Context.instance().socket(zmq.DEALER))
    dealer.linger, dealer.rcvtimeo = 0, 15_000
    dealer.connect(tier.address)
    for frames, complaint in [
        ([b""], "not a message of the tier's protocol"),
        ([b"\x80\x04pickle"], "not a message of the tier's protocol"),
        ([b"\x92\x03" + b"\x91" * 100_000], "not a message of the tier's protocol"),
        ([msgpack.packb([1, ["Ping"]])], "protocol version 1 came, where 3 is spoken"),
        ([msgpack.packb([3, ["Explode"]])], "Explode"),
        ([msgpack.packb([3, ["Lookup", ["text"]]])], "Expected `bytes`, got `str`"),
        ([msgpack.packb([3, ["Lookup", []]])], "not registered"),
        ([msgpack.packb([3, ["Ping"]]), b"more"], "Ping came with 2 frames"),
    ]:
        dealer.send_multipart(frames)
        assert complaint in protocol.decode_reply(dealer.recv()).reason
    assert start_engine(tier).store(text(1))

"""A tier on tcp:// serves only those who have its key."""

from types import SimpleNamespace

import pytest
import zmq

from kvfold.tier import protocol
from kvfold.tier.access import SharedKey, key_for
from tests.servers import run_kvfold
from tests.tier.rig import SECRET, text

WRAPPED = f"{'a1' * 32}\n{'b2' * 12}\n"  # as by `openssl rand -base64 64`


@pytest.mark.parametrize("key", [None, SharedKey(SECRET + b"!")], ids=["none", "another"])
def test_an_engine_without_the_key_neither_reads_nor_writes(start_tier, start_engine, key):
    tier = start_tier("inline")
    owner, stranger = start_engine(tier), start_engine(tier, key=key, timeout_s=0.5)
    assert owner.store(text(1))
    assert (stranger.hit(text(1)), stranger.load(text(1))) == (0, False)
    assert not stranger.store(text(2))
    assert (len(tier.clients()), owner.hit(text(1)), owner.hit(text(2))) == (2, 4, 0)


def test_the_servers_public_key_is_not_enough(stack, start_tier):
    tier, answered = start_tier("inline"), []
    for has_own_pair in (False, True):
        dealer = stack.enter_context(zmq.Context.instance().socket(zmq.DEALER))
        dealer.linger = 0
        tier.key.present(dealer)
        if has_own_pair:
            dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
        dealer.connect(tier.address)
        dealer.send(protocol.encode(protocol.GetStatus()))
        answered.append(bool(dealer.poll(1000 if has_own_pair else 15_000)))
    assert answered == [True, False]


def test_status_needs_the_key_and_the_server_still_stops_cleanly(start_tier):
    tier = start_tier("inline")
    status = "tier", "status", "--listen", tier.address
    assert "needs --key-file" in run_kvfold(*status).stderr
    assert "4.0MiB used" in run_kvfold(*status, "--key-file", tier.options["key_file"]).stdout
    tier.process.terminate()
    assert tier.process.wait(15) == 0


def public_key_of(file, content):
    file.write_bytes(content)
    key_for("tcp://127.0.0.1:1", str(file), "--key-file").present(socket := SimpleNamespace())
    return socket.curve_publickey


@pytest.mark.parametrize(
    "saved",
    [
        f"\ufeff{WRAPPED}",
        WRAPPED.rstrip(),
        *(WRAPPED.replace("\n", end) for end in ("\r\n", "\r", " \n", "\n\n", "")),
    ],
    ids=["BOM", "no last newline", "CRLF", "CR", "spaces", "blank lines", "one line"],
)
def test_a_key_is_the_same_however_an_editor_saves_it(tmp_path, saved):
    texts = saved, WRAPPED, WRAPPED.replace("2\n", "3\n")
    found, clean, another = (public_key_of(tmp_path / "key", each.encode()) for each in texts)
    assert found == clean != another


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (WRAPPED.encode("utf-16"), "is not text in UTF-8"),
        (WRAPPED.encode("utf-16-le"), "is not text in UTF-8"),
        (b"a" + b" " * 40 + b"b", "has under 32 bytes"),
    ],
    ids=["UTF-16", "UTF-16 without a BOM", "mostly blank"],
)
def test_a_key_that_would_be_misread_is_refused_with_the_cause(tmp_path, content, complaint):
    with pytest.raises(protocol.TierError, match=complaint):
        public_key_of(tmp_path / "key", content)

"""A tier on tcp:// serves only those who have its key."""

import pytest
import zmq

from kvfold.tier import protocol
from kvfold.tier.access import SharedKey
from tests.servers import run_kvfold
from tests.tier.rig import SECRET, text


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

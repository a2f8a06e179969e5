import zlib

import pytest

from kvfold.indexer import PrefixIndex
from kvfold.indexer.events.sequencer import REPLAY_SILENCE_S, WARNING_INTERVAL_S, Sequencer
from tests.wire import batch, group, prompt, removed, stored, tokens

SILENCE = REPLAY_SILENCE_S


def payload(seq, life=0):
    """One block of its own, so that a cache's count says how many batches it reflects."""
    return batch(stored([seq], tokens(1, start=seq)), ts=life)


def start(*live, can_replay=True):
    sequencer = Sequencer(PrefixIndex().add_pod("a", "m"), can_replay=can_replay)
    sequencer.on_connect(0)
    sequencer.on_replay_end(0)
    for seq in live:
        sequencer.on_live(seq, payload(seq), 0)
    return sequencer


def answer(sequencer, *seqs, life=0):
    for seq in seqs:
        sequencer.on_replayed(seq, payload(seq, life), 0)
    sequencer.on_replay_end(0)


def state(sequencer):
    return sequencer.history, sequencer.last_seq, sequencer.cache.blocks.get("GPU", 0)


def test_joining_asks_for_everything_and_counts_the_overlap_once():
    sequencer = Sequencer(PrefixIndex().add_pod("a", "m"), can_replay=True)
    assert state(sequencer) == ("recovering", None, 0)
    sequencer.on_connect(0)
    assert sequencer.request.start_seq == 0
    sequencer.on_live(2, payload(2), 0)
    answer(sequencer, 0, 1, 2, 3)
    sequencer.on_live(3, payload(3), 0)
    assert state(sequencer) == ("complete", 3, 4)


def test_a_gap_is_filled_before_later_batches_apply():
    sequencer = start(0, 1, 4)
    assert (sequencer.request.start_seq, state(sequencer)) == (1, ("recovering", 1, 2))
    answer(sequencer, 1, 2, 3, 4)
    assert state(sequencer) == ("complete", 4, 5)


def test_a_reply_with_holes_is_asked_for_again():
    sequencer = start(0, 5)
    answer(sequencer, 1, 3)
    assert sequencer.request.start_seq == 2
    sequencer.on_replayed(2, payload(2), 0)
    sequencer.on_time(SILENCE)  # the end marker was dropped too
    assert sequencer.request.start_seq == 3
    answer(sequencer, 4, 5)
    assert state(sequencer) == ("complete", 5, 6)


def test_a_gap_that_opened_after_the_request_gets_a_request_of_its_own():
    sequencer = start()
    sequencer.on_connect(0)
    sequencer.on_live(1, payload(1), 0)
    answer(sequencer)
    answer(sequencer, 0, 1)
    assert state(sequencer) == ("complete", 1, 2)


def test_a_gap_that_the_buffer_has_passed_drops_the_blocks():
    sequencer = start(0, 1, 9)
    answer(sequencer, 7, 8, 9)
    assert (state(sequencer), sequencer.gaps) == (("partial", 9, 3), 1)


def test_a_gap_with_no_replay_socket_drops_the_blocks():
    assert state(start(0, 1, 4, 5, can_replay=False)) == ("partial", 5, 2)


def test_a_silent_replay_socket_is_abandoned():
    sequencer = start(0, 4, 6)
    sequencer.on_time(SILENCE)
    assert sequencer.history == "recovering"
    sequencer.on_time(2 * SILENCE)
    assert state(sequencer) == ("partial", 6, 1)


def test_a_replay_that_breaks_off_leaves_it_open_whether_there_is_a_gap():
    sequencer = start(0, 1)
    sequencer.on_connect(0)
    sequencer.on_replayed(1, payload(1), 0)
    for tick in (1, 2):
        sequencer.on_time(tick * SILENCE)
    assert state(sequencer) == ("partial", 1, 2)
    sequencer.on_live(2, payload(2), 0)
    assert state(sequencer) == ("complete", 2, 3)


def test_a_live_batch_from_before_a_skipped_gap_is_no_restart():
    sequencer = start(17)
    answer(sequencer, 17)
    sequencer.on_live(19, payload(19), 0)
    answer(sequencer, 22, 23)
    answer(sequencer, 22, 23)
    sequencer.on_live(20, payload(20), 0)
    answer(sequencer, 23)
    assert (state(sequencer), sequencer.restarts) == (("partial", 23, 2), 0)


def test_a_restart_shows_in_a_number_from_before_what_is_remembered():
    sequencer = start()
    sequencer.on_connect(0)
    for _ in range(2):
        answer(sequencer, 899, 900)
    sequencer.on_live(1, payload(1, life=1), 0)
    answer(sequencer)
    answer(sequencer, 0, 1, life=1)
    assert state(sequencer) == ("complete", 1, 2)


@pytest.mark.parametrize("live", [[], [5]], ids=["idle", "busy"])
def test_replies_of_one_batch_each_are_enough(live):
    sequencer = start(0)
    sequencer.on_connect(0)
    for seq in live:
        sequencer.on_live(seq, payload(seq), 0)
    if not live:
        answer(sequencer, 0, 1)
    for _ in range(10):
        if sequencer.request:
            answer(sequencer, *range(sequencer.request.start_seq, 6)[:1])
    assert (state(sequencer), sequencer.request) == (("complete", 5, 6), None)


def test_replies_that_never_have_an_end_marker_are_enough():
    sequencer = start(0, 2)
    for tick in range(1, 4):
        for seq in range(sequencer.request.start_seq, 3):
            sequencer.on_replayed(seq, payload(seq), 0)
        sequencer.on_time(10 * tick)
    assert (state(sequencer), sequencer.request) == (("complete", 2, 3), None)


def test_a_snapshot_that_cannot_be_checked_still_shows_that_batches_are_missing():
    saved = start(0, 1).save()
    assert Sequencer(PrefixIndex().add_pod("a", "m"), saved=saved).history == "partial"


def test_no_more_than_a_limit_is_pending(monkeypatch):
    monkeypatch.setattr("kvfold.indexer.events.sequencer.MAX_PENDING_BYTES", 2 * len(payload(5)))
    assert state(start(0, 5, 6, 7))[1:] == (7, 3)


@pytest.mark.parametrize("can_replay", [True, False])
def test_a_number_that_comes_again_with_other_bytes_is_a_restart(can_replay):
    sequencer = start(0, 1, 2, 1, can_replay=can_replay)
    assert state(sequencer) == ("complete", 2, 3)
    sequencer.on_live(0, payload(0, life=1), 0)
    answer(sequencer)
    assert state(sequencer) == ("complete", 0, 1)


def test_reconnecting_to_the_same_process_keeps_the_blocks():
    sequencer = start(0, 1, 2)
    sequencer.on_connect(0)
    assert sequencer.request.start_seq == 2
    answer(sequencer, 2, 3)
    assert state(sequencer) == ("complete", 3, 4)


@pytest.mark.parametrize("published", [0, 2, 3, 5])
def test_reconnecting_to_a_new_process_replaces_them(published):
    sequencer = start(0, 1, 2)
    sequencer.on_connect(0)
    if published > 3:
        sequencer.on_live(3, payload(3, life=1), 0)  # the very number that was due
    if published >= 3:
        sequencer.on_replayed(2, payload(2, life=1), 0)
    else:
        sequencer.on_replay_end(0)
    assert (sequencer.request.start_seq, state(sequencer)) == (0, ("recovering", None, 0))
    answer(sequencer, *range(published), life=1)
    assert state(sequencer) == ("complete", published - 1 if published else None, published)


@pytest.mark.parametrize("can_replay", [True, False])
def test_a_reconnection_that_cannot_be_verified_drops_the_blocks(can_replay):
    sequencer = start(0, 1, 2, can_replay=can_replay)
    sequencer.on_connect(0)
    sequencer.on_live(3, payload(3, life=1), 0)
    sequencer.on_time(SILENCE)
    sequencer.on_time(2 * SILENCE)
    assert state(sequencer) == ("partial", 3, 1)


def test_a_gap_shows_a_restart_that_no_reconnection_did():
    sequencer = start(0, 1, 2)
    sequencer.on_live(5, payload(5, life=1), 0)
    sequencer.on_replayed(2, payload(2, life=1), 0)
    assert (sequencer.request.start_seq, sequencer.restarts) == (0, 1)
    answer(sequencer, *range(6), life=1)
    assert state(sequencer) == ("complete", 5, 6)


def test_a_pod_that_may_be_the_same_process_is_partial_until_it_shows_otherwise():
    sequencer = start(0, 1, can_replay=False)
    sequencer.on_disconnect()
    assert state(sequencer) == ("recovering", 1, 2)
    sequencer.on_connect(0)
    assert state(sequencer) == ("partial", None, 0)
    sequencer.on_live(0, payload(0, life=1), 0)
    assert state(sequencer) == ("complete", 0, 1)


def test_the_layout_outlives_a_gap_but_not_a_restart():
    index = PrefixIndex()
    sequencer = Sequencer(index.add_pod("a", "m"))
    sequencer.on_live(0, batch(stored([], tokens(1), **group(1, "mamba"))), 0)
    sequencer.on_live(2, payload(2), 0)
    assert not index.score("m", prompt(1, start=2))
    sequencer.on_live(0, payload(2), 0)
    assert index.score("m", prompt(1, start=2))


def test_malformed_batches_are_counted_logged_at_a_bounded_rate_and_stop_nothing(caplog):
    sequencer = start(0)
    for seq in range(1, 101):
        sequencer.on_live(seq, b"\xc1", seq * WARNING_INTERVAL_S / 40)
    sequencer.on_live(101, payload(101), 30)
    assert (state(sequencer), sequencer.malformed_batches) == (("partial", 101, 1), 100)
    assert len(caplog.records) == 3


def test_a_malformed_batch_is_a_gap_as_it_may_hold_a_removal():
    sequencer = start(0, 1)
    sequencer.on_live(2, batch(removed([0]), stored([5], ["a word"])), 0)
    assert (state(sequencer), sequencer.gaps) == (("partial", 2, 0), 1)


def test_an_idle_pod_that_has_lost_nothing_stays_complete_with_or_without_an_answer():
    sequencer = start(0, 1)
    for finish in (lambda: answer(sequencer, 1), lambda: sequencer.on_time(SILENCE)):
        sequencer.on_idle(0)
        assert (sequencer.request.start_seq, state(sequencer)) == (1, ("complete", 1, 2))
        finish()
        assert (sequencer.request, state(sequencer)) == (None, ("complete", 1, 2))


def test_silence_about_an_idle_pod_settles_nothing():
    sequencer = start()
    sequencer.on_connect(0)
    for tick in (1, 2):
        sequencer.on_time(tick * SILENCE)
    sequencer.on_idle(0)
    sequencer.on_time(SILENCE)
    assert (sequencer.request, sequencer.history) == (None, "partial")


def test_asking_an_idle_pod_shows_a_restart_that_no_reconnection_did():
    sequencer = start(0, 1)
    sequencer.on_idle(0)
    sequencer.on_replayed(1, payload(1, life=1), 0)
    assert (sequencer.restarts, state(sequencer)) == (1, ("recovering", None, 0))


def test_a_refused_batch_is_not_asked_for_again():
    sequencer = start(0, 1)
    sequencer.on_idle(0)
    sequencer.on_replayed(1, payload(1), 0)
    sequencer.on_replay_refused(0)
    answer(sequencer)
    sequencer.on_idle(0)
    assert (sequencer.request.start_seq, state(sequencer)) == (3, ("partial", 2, 0))


@pytest.mark.parametrize("first_seq", [0, 3])
def test_a_run_of_batches_does_what_they_do_one_by_one(first_seq):
    payloads = [batch(stored([n], tokens(1, n), padding=bytes(40 * n))) for n in range(300)]
    payloads[7] = payloads[8] = payloads[290] = b"malformed"
    payloads[100] = batch(stored([1], tokens(1, 1), medium="CPU"))
    run, single = (Sequencer(PrefixIndex(seed=1).add_pod("a", "m")) for _ in range(2))
    run.on_live_run(first_seq, payloads, 0)
    for seq, payload in enumerate(payloads, first_seq):
        single.on_live(seq, payload, 0)
    assert run.save() == single.save()
    assert (run.arrivals, run.malformed_batches, run.gaps) == (300, 3, single.gaps)
    assert run.save().fingerprint == len(payloads[-1]) << 32 | zlib.crc32(payloads[-1])

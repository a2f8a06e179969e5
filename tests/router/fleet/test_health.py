from kvfold.router.fleet.health import Health


def test_one_missed_probe_is_forgiven_and_two_are_not():
    health = Health(is_up=True)
    for _ in range(3):
        health.probe_failed()
        assert health.is_up
        health.probe_passed()
    health.probe_failed()
    health.probe_timed_out()
    assert not health.is_up


def test_a_pod_that_still_sends_replies_is_slow_and_not_frozen():
    health, given_up = Health(is_up=True), []
    health.aborts.add(lambda: given_up.append(True))
    for _ in range(10):
        health.was_heard = True
        health.probe_timed_out()
    assert (health.is_up, given_up) == (True, [])
    for expected in ([], [], [True], [True, True]):
        health.probe_timed_out()
        assert given_up == expected

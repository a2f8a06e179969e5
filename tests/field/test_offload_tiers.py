"""Prefixes that have left the GPU."""

from tests.wire import offloaded, prompt, removed, stored, tokens

HASHES = [1, 2, 3, 4]


def by_medium(gateway, ids):
    return {pod["pod"]: pod["by_medium"] for pod in gateway.score(ids)["pods"] if pod["hit_tokens"]}


def test_a_prefix_offloaded_by_hash_matches_until_the_cpu_drops_it(gateway, a):
    a.cache(gateway, 4, medium="GPU")
    a.tell(gateway, offloaded(HASHES))
    assert by_medium(gateway, prompt(4)) == {"a": {"GPU": 64}}
    a.tell(gateway, removed(HASHES, medium="GPU"))
    assert by_medium(gateway, prompt(4)) == {"a": {"CPU": 64}}
    a.tell(gateway, removed(HASHES, medium="CPU"))
    assert by_medium(gateway, prompt(4)) == {}


def test_the_gpu_wins_but_a_cpu_hit_is_reported_in_full(gateway, a, b):
    a.tell(gateway, stored(HASHES, tokens(4)), offloaded(HASHES), removed(HASHES))
    b.cache(gateway, 4)  # a tie would go to the other
    assert gateway.hits(prompt(4)) == {"a": 64, "b": 64}
    assert gateway.score(prompt(4))["best"] == "b"
    assert {gateway.complete(prompt(4)) for _ in range(2)} == {("b", 64)}


def test_pods_that_share_a_cache_server_are_credited_until_it_evicts(
    start_gateway, start_pod, a, b
):
    """As with LMCache's multi-process connector, each of them publishes the server's events."""
    c, chunks = start_pod("c"), [b"\x01" * 32, b"\x02" * 32]
    gateway = start_gateway(a.config, b.config, c.config)
    for pod in (a, b, c):
        pod.publisher.wait_for_subscriber()
        pod.tell(gateway, stored([1, 2], tokens(2, start=0), medium="GPU"))
    for pod in (a, b):
        first = stored(chunks[:1], tokens(16), None, 256, medium="CPU")
        pod.tell(gateway, first, stored(chunks[1:], tokens(32)[256:], chunks[0], 256, medium="CPU"))
    assert by_medium(gateway, prompt(32)) == {"a": {"CPU": 512}, "b": {"CPU": 512}}
    assert {gateway.complete(prompt(32)) for _ in range(3)} == {("a", 512), ("b", 512)}
    for chunk, left in [(chunks[1], {"a": 256, "b": 256}), (chunks[0], {})]:
        for pod in (a, b):
            pod.tell(gateway, removed([chunk], medium="CPU"))
        assert gateway.hits(prompt(32)) == left

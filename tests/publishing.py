"""What tests do to a publisher that kvfold itself never does."""

import time

from kvfold.tier.publisher import Publisher

POLL_S = 0.005


def publish_lost(publisher, payload, topic=b""):
    """Number a batch and keep it for replay, but do not send it. Returns its number."""
    with publisher._lock:
        return publisher._keep(payload, topic)


def wait_for_subscriber(publisher, timeout=10):
    """Block until the next batch would reach a subscriber."""
    deadline, topics = time.monotonic() + timeout, vars(publisher).setdefault("_topics", set())
    while True:
        with publisher._lock:
            while publisher._live.poll(0):
                notice = publisher._live.recv()
                (topics.add if notice.startswith(b"\x01") else topics.discard)(notice[1:])
        if b"" in topics:
            return
        if time.monotonic() >= deadline:
            raise TimeoutError(f"nothing subscribed to {publisher.events} within {timeout} s")
        time.sleep(POLL_S)


class ScriptedPublisher(Publisher):
    wait_for_subscriber = wait_for_subscriber

    def publish(self, payload, topic=b"", *, lose=False):
        return publish_lost(self, payload, topic) if lose else super().publish(payload, topic)

"""Ordered batches of events from ZMQ."""

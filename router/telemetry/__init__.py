"""Finished requests, as metrics, history and log lines."""

"""Pulls of KV from the tiers of other nodes."""

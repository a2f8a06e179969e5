"""Applies KV events to the prefix index, and looks prompts up in it."""

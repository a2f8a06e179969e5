"""Applying events to the index, and looking prompts up in it."""

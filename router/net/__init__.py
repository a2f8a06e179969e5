"""Reads and writes HTTP bytes, towards clients and towards pods."""

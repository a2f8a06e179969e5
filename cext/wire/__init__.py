"""Untrusted bytes, read into structs."""

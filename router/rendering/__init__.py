"""Turns a request into the token ids that its pod will compute. Start at `renderer.py`."""

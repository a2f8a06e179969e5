"""A request as the token ids that its pod will compute. `renderer.py` is the way in."""

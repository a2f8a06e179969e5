"""The disk level: a copy of the pool's chunks in plain files, which outlives the server."""

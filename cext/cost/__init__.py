"""The arithmetic of a request's cost on each target."""

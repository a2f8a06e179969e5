"""`Router`, which chooses a pod and counts its load."""

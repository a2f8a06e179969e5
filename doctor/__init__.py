"""`kvfold doctor`: probing a pod, and saying what keeps it from a hit."""

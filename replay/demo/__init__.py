"""`kvfold demo`."""

"""`kvfold simulate`."""

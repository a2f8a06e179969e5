"""`kvfold replay` and `kvfold inspect`."""

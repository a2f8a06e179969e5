"""`Indexer`, which serving, `record` and `replay` drive."""

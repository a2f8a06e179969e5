"""`kvfold report`: why a recording's hit rate is what it is, and what more cache would buy."""

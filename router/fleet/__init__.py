"""Which pods exist, and how healthy they are."""

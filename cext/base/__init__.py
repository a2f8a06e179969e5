"""Memory, tables and hashing."""

"""The native core: payload reader, prefix names, tables and the fold. Only `frames` does I/O."""

"""The native core, free of I/O: payload reader, prefix names, tables and the fold."""

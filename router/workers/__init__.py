"""Worker processes, and what they and the main process say to each other."""

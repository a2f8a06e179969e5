"""Finding pods that the settings do not list."""

"""The routes, and their JSON."""

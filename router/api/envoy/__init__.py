"""The endpoint picker for Envoy."""

"""The HTTP side: fleet, prompt rendering, policy, gateway and REST API."""

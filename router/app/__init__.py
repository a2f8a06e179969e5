"""Building the parts, and running them."""

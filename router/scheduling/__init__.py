"""The cost of a request, and the queue. No I/O and no clock."""

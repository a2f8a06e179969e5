"""Runs the application on uvicorn. No other package uses uvicorn's internals.

They provide limits on slow clients, and the fast paths: no task or timer for each request, a small
body handed over whole, one write for a reply's head and body, direct writes of chunks, and noticing
without a task that a client has left. Each fast path falls back to plain ASGI behind middleware,
under another server, and on a uvicorn that lacks one of the internals.
"""

"""Carrying one request to a pod, and its response back."""

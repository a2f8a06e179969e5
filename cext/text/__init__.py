"""Passes over a prompt's text that every request makes."""

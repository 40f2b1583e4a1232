"""Paths and URLs, and the one way to write a stored file."""

"""Runs a build: the cache, the workers and what the user sees."""

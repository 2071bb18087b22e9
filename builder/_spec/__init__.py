"""Reads specs, and expands each into the jobs that compile its variants."""

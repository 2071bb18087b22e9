"""The files that `python -m builder init` copies."""

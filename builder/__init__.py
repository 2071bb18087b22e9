"""Compiles specs into bundles. Its interface is `python -m builder`, and `builder.device`."""

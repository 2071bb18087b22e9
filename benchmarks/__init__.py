"""Benchmarks. Run each from the checkout's root, as `python benchmarks/NAME.py`."""

"""Benchmarks. docs/benchmarks.md gives their commands and figures."""

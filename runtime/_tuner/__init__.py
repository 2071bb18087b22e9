"""Measures variants against each other. `runtime.tuning` and the `tune` command drive it."""

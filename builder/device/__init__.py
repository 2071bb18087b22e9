"""The library that kernels are written with. Its modules need the DSL: see docs/device.md."""

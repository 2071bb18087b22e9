"""The library that kernels are written with. It needs the DSL: see docs/reference/device.md."""

"""The library that kernels are written with. Its modules import the DSL; docs/device.md has them."""

"""Turns a host function, as LLVM IR, into a launch plan."""

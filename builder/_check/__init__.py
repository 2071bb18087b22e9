"""Holds a plan to the host function it was lifted from, and to its cubin."""

"""Brings a caller's objects to plain values, and writes calls down."""

"""Chooses the variant for a call, with no driver."""

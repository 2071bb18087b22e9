"""Writes bundles: their indexes, and publishing, merging and pruning them."""

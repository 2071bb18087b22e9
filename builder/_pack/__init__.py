"""Packs bundles for shipping: subsets, the three formats, and comparing two bundles."""

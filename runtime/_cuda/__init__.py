"""Loads cubins and launches them, through the CUDA driver."""

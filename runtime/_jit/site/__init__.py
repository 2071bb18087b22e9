"""The folder that capture and replay put on PYTHONPATH."""

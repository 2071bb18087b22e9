"""Finds the calls that an old bundle takes and a new one refuses."""

"""Checks one call of a custom op against what the op declares."""

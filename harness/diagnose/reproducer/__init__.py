"""Writes a failing cell as a script in plain torch, and runs it."""

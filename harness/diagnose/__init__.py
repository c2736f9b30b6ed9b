"""Says where a failure comes from, and whether it is known."""

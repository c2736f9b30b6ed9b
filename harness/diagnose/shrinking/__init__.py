"""Makes a failing graph into a program of a few lines that fails in the same way."""

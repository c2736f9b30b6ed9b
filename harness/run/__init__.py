"""One case in one mode: run it, compare it with eager, and judge it."""

"""Checks a program's own compiled calls, where they happen."""

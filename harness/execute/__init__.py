"""Runs trials in other processes, and reads how they end."""

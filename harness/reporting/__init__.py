"""The HTML page of a run. Nothing here imports torch."""

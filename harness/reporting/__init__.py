"""Results as text, JSON and HTML. Nothing here imports torch."""

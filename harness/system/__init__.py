"""Files, GPUs, memory, and whose code a file holds. Nothing here imports torch."""

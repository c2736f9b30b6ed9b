"""Where expected graphs are kept, and how they are read and updated. Nothing here imports torch."""

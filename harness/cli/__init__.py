"""The `harness` command. Nothing here imports torch."""

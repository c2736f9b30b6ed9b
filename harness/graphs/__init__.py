"""From torch's graph logs to canonical text. Nothing here imports torch."""

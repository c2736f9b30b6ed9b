"""What users call: `op`, `case`, `check` and `known_bug`, with their options."""

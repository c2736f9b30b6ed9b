"""Several ranks: how they keep in step, and their collectives."""

"""Makes the calls of a case, and observes what they do."""

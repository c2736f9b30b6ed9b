"""What the judge can run again in eager: a cell, or one call of an op."""

"""One record for every result, and the journal that brings records home. It imports no torch."""

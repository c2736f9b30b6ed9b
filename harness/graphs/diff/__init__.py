"""What differs between two canonical graphs, and differences grouped by cause. No torch here."""

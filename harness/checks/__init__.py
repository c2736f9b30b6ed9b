"""What a cell is held to: eager, its expectations, and the contracts of its ops."""

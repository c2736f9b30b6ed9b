"""From one valid call of an op, writes and runs the programs that it should survive."""

"""What it means for a compiled call to equal an eager one."""

"""What a case can expect of its graphs and its compiles."""

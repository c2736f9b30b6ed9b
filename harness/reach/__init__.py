"""What a function reaches besides its arguments, and how to put that back."""

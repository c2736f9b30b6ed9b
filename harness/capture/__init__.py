"""Takes hold of what a call reaches: its arguments, its state, its op calls and its gradients."""

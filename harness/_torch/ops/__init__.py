"""Schemas, the dispatcher and fake tensors."""

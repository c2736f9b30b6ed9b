"""Generates ops and programs, and turns those that go wrong into findings."""

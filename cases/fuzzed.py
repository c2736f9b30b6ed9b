"""A short fuzz with a fixed seed. `./nox -s fuzz` runs it for longer, with a new one."""

from harness import fuzz

any_schema = fuzz(programs=12)
with_gradients = fuzz(programs=4, gradients=True)

"""What may follow the tracing of an exported program."""

RELOAD, DECOMPOSE, PACKAGE = "reload", "decompose", "package"
ANY_SIZE = "any size"  # No step: the first program takes every call that it does not refuse.

"""What may follow the tracing of an exported program."""

RELOAD, DECOMPOSE, PACKAGE = "reload", "decompose", "package"

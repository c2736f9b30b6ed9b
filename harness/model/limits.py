"""What the harness is known to handle. docs/performance.md lists the sizes that it refuses."""

NEWEST_TESTED_TORCH = (2, 16)  # A newer one runs, and the summary says so.

MIB = 1 << 20

GOLDEN_BYTES = 256 * MIB
GRAPH_BYTES = 32 * MIB
LOG_BYTES = 4096 * MIB
NESTING = 50  # Of subgraphs, and of the expressions in one statement.


def larger_than(limit: int) -> str:
    return f"larger than the limit of {limit // MIB:,} MiB"

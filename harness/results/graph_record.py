"""What a watch learns of each graph."""

from dataclasses import dataclass, field

from harness.results.record import Record

# The topics of a watch's notes in the journal.
BREAKS, UNWATCHED, COMPILATIONS = "break", "unwatched", "compilation"


@dataclass(kw_only=True)
class GraphRecord(Record):
    """One compiled graph. `case` is its function and place."""

    function: str  # Its qualified name, after that of its module.
    qualname: str
    ops: int  # 0 if that is not known.
    place: str  # The function's file and line.
    compile_id: str
    test: str  # The one that was running, if any.
    process: str  # Such as "rank 1"; empty for an ordinary one.
    recompile_reason: str = ""
    calls: int = 0
    checked: int = 0
    traced_calls: int = 0  # Those of them that were held against the Python function too.
    why_not_traced: list[str] = field(default_factory=list)  # Each follows "since".
    notes: list[str] = field(default_factory=list)
    open_checks: int = 0  # Those that have begun and not ended.
    backward_passes: int = 0  # Those that were checked.
    uncopied: int = 0  # Bytes of weights and caches, in which a stray write would not be seen.
    copies: dict[str, int] = field(default_factory=dict)  # In bytes, by op and argument.
    # Some of the shapes that its first arguments had in the checked calls.
    shapes: dict[str, list[list[int]]] = field(default_factory=dict)
    accepted: list[str] = field(default_factory=list)  # The baseline's entries that have shown.

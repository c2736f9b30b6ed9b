"""Leads from the statements of an edit to the user's code."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from harness.graphs.diff.changes import Edit
from harness.graphs.diff.statements import DEF, INPUT, ORIGIN, RETURN, GraphStatement
from harness.graphs.notes import Place
from harness.model.errors import display_path


def with_places(
    edits: Iterable[Edit], statements: Sequence[GraphStatement], known: Sequence[Place | None]
) -> list[Edit]:
    """`known` has an entry for each statement of a function's body."""
    body = [at for at, each in enumerate(statements) if each.callee not in (DEF, INPUT, ORIGIN)]
    places = dict(zip(body, known, strict=True))
    inner = [at for at in body if statements[at].callee != RETURN]
    # What the compiler adds has no source. It serves its reader, or else writes back its operand.
    for index in reversed(inner):
        for operand in statements[index].operands:
            if operand in places:
                places[operand] = places[operand] or places[index]
    for index in inner:
        earlier = (places.get(at) for at in reversed(statements[index].operands))
        places[index] = places[index] or next(filter(None, earlier), None)
    found = ((edit, filter(None, map(places.get, sorted(edit.at)))) for edit in edits)
    return [replace(edit, at=(), places=tuple(dict.fromkeys(each))) for edit, each in found]


def place_lines(places: Iterable[Place], most: int | None = None) -> Iterator[str]:
    """One line for each source line, with the modules in which it ran."""
    modules: dict[tuple[str, int, str], dict[str, None]] = {}
    for each in places:
        modules.setdefault((each.file, each.line, each.code), {})[each.module] = None
    for (file, line, code), paths in list(modules.items())[:most]:
        first, *others = [*filter(None, paths)] or [""]
        inside = (f" in {first}" if first else "") + (f" and {len(others)} more" if others else "")
        yield f"at {display_path(Path(file))}:{line}{inside}{': ' if code else ''}{code}"
    if most is not None and len(modules) > most:
        yield f"and at {len(modules) - most} more"

"""How a statement that is in both graphs differs: its arguments and its type."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from harness.graphs.diff.changes import Edit
from harness.graphs.diff.statements import (
    ARITHMETIC,
    DEF,
    GETITEM,
    INPUT,
    ORIGIN,
    RETURN,
    GraphStatement,
)
from harness.graphs.parse import UnreadableGraphError, parse_expression
from harness.graphs.types import tensor_parts

_NUMBERS = re.compile(r"[\d\s,.+*/()\[\]se-]+")
# auto_functionalized_v2 names these after the op's own arguments.
_VIEW_KEYWORD = re.compile(
    r"^_\w+?_(base_index|size|stride|storage_offset|slice_\w+|alias|length)$"
)
_SUBJECTS = {
    INPUT: "an input",
    RETURN: "the result",
    GETITEM: "an element of a result",
    ARITHMETIC: "an operator",
    ORIGIN: "the origin of a size or an input",
}
_PARTS = ("dtype", "shape", "strides", "device")


def subject(statement: GraphStatement) -> str:
    return _SUBJECTS.get(statement.callee, f"`{statement.callee}`")


def _became(cause: str, old: str, new: str, verb: str = "changes") -> Edit:
    """A changed value. Numbers differ from case to case, so they are no part of its cause."""
    exact = f"{cause}: {old} became {new}"
    is_numeric = _NUMBERS.fullmatch(old + new) or len(old + new) > 80
    return Edit(f"{cause} {verb}" if is_numeric else exact, exact, has_values=True)


def form_edits(old: GraphStatement, new: GraphStatement) -> Iterator[Edit]:
    if old.form == new.form:
        return
    if old.callee != new.callee:
        yield Edit(f"`{old.callee}` became `{new.callee}`")
    elif old.callee in (DEF, INPUT):
        yield Edit(f"{'a graph' if old.callee == DEF else 'an input'} has another name")
    elif old.callee == ORIGIN:
        yield _became(subject(old), old.form, new.form)
    elif old.callee == RETURN:
        yield Edit("the graph returns more, fewer or other values")
    elif (before := _arguments(old.form)) and (after := _arguments(new.form)):
        if before == after:
            yield Edit(f"{subject(old)} has its keywords in another order")
        for name in {**before, **after}:
            shown = _VIEW_KEYWORD.sub(r"_*_\1", name)
            if name not in before or name not in after:
                verb, value = ("loses", before[name]) if name in before else ("gains", after[name])
                cause = f"{subject(old)} {verb} argument {shown}"
                yield Edit(cause, f"{cause} ({value})", has_values=True)
            elif before[name] != after[name]:
                yield _became(f"argument {shown} of {subject(old)}", before[name], after[name])
    else:
        yield _became(subject(old), old.form, new.form)


def _arguments(form: str) -> dict[str, str]:
    try:
        node = parse_expression(form)
    except UnreadableGraphError:
        return {}
    found = {str(at): ast.unparse(each) for at, each in enumerate(node.args, 1)}
    return found | {f"{name}=": ast.unparse(each) for name, each in node.keywords.items()}


def type_changes(old: GraphStatement, new: GraphStatement) -> dict[str, tuple[str, str]]:
    # The type of an in-place op stands only where its result is read.
    if old.type == new.type or (old.builtin.endswith("_") and not (old.type and new.type)):
        return {}
    before, after = tensor_parts(old.type), tensor_parts(new.type)
    if not (before and after):
        return {"type": (old.type or "none", new.type or "none")}
    parts = zip(_PARTS, before, after, strict=True)
    return {name: (one or "none", other or "none") for name, one, other in parts if one != other}


def type_edit(statement: GraphStatement, part: str, old: str, new: str) -> Edit:
    cause = f"the {part} of {subject(statement)}"
    if part == "strides":
        return replace(_became(cause, old, new, "change"), has_values=False)
    return _became(cause, old, new)

"""Asks the pattern matcher why a pass's patterns left a graph alone."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch._inductor import pattern_matcher

from harness._torch.ops.library import Op, is_custom
from harness._torch.patches import Patch
from harness.graphs.canonical import display_op_name

_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2")
# By op, the wrapper that it is called through; empty for a direct call.
_Calls = dict[Op, str]


@contextmanager
def noting_matchers() -> Iterator[list[Any]]:
    """The `PatternMatcherPass`es that are applied meanwhile.

    Patching `apply` would miss a pass that is the bound method itself, so this waits in a helper.
    """
    matchers: list[Any] = []
    helper = Patch.MATCHER.original

    def noting(*args: Any) -> Any:
        frame = inspect.currentframe()
        caller = frame.f_back.f_locals.get("self") if frame and frame.f_back else None
        if isinstance(caller, pattern_matcher.PatternMatcherPass) and caller not in matchers:
            matchers.append(caller)
        return helper(*args)

    with Patch.MATCHER.replace(noting):
        yield matchers


def misses(matchers: list[Any], graph: torch.fx.Graph) -> list[str]:
    """Why the patterns match nothing more, for those that have an op in common with the graph."""
    emitted = dict(filter(None, (_call(node.target, node.args) for node in graph.nodes)))
    near, far = [], []
    with suppress(Exception):  # It is only advice, and patterns are the user's code.
        for entries in (each for matcher in matchers for each in matcher.patterns.values()):
            for entry in entries:
                wanted = dict(_calls_in(entry.pattern))
                if wanted.keys() & emitted.keys():
                    near += _why_not(entry, wanted, emitted, graph)
                elif wanted:
                    far.append(f"the graph has none of the pattern's ops: {_names(wanted)}")
    return list(dict.fromkeys(near or far))


def _call(target: Any, args: Any) -> tuple[Op, str] | None:
    name = getattr(target, "__name__", "")
    if name in _WRAPPERS and args and isinstance(args[0], Op):
        return args[0], name
    return (target, "") if isinstance(target, Op) else None


def _calls_in(pattern: Any) -> Iterator[tuple[Op, str]]:
    pending, seen = [pattern], set()
    while pending:
        item = pending.pop()
        if isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, pattern_matcher.PatternExpr) and id(item) not in seen:
            seen.add(id(item))
            args = getattr(item, "args", ())
            if call := _call(next(iter(getattr(item, "fns", ())), None), args):
                yield call
            pending += [*args, *getattr(item, "kwargs", {}).values()]
            pending += [getattr(item, name, None) for name in ("outputs", "pattern")]


def _why_not(entry: Any, wanted: _Calls, emitted: _Calls, graph: torch.fx.Graph) -> list[str]:
    for op, wrapper in wanted.items():
        if emitted.get(op, wrapper) != wrapper:
            forms = [f"`{each}`" if each else "a direct call" for each in (wrapper, emitted[op])]
            return [f"the pattern is written for {forms[0]} and this mode emits {forms[1]}"]
    if absent := wanted.keys() - emitted.keys():
        if not any(map(is_custom, wanted.keys() - absent)) and len(absent) > 1:
            return []
        return [f"the pattern calls {_names(absent)}, which the graph does not"]
    anchors = [node for node in graph.nodes if node.target in entry.pattern.fns]
    reasons = [_in_words(entry.pattern.match(node)) for node in anchors]
    return [each for each in reasons if each] or [
        f"the graph has the pattern's ops ({_names(wanted)}), but not connected in the same way, "
        "or with other constant arguments"
    ]


def _in_words(result: Any) -> str:
    if pattern_matcher.is_match(result):
        return (
            "the pattern's ops are there, but the match is refused: by its extra_check, because "
            "tracing it again at this graph's shapes and dtypes gives other ops or constants, or "
            "because a write lies between them"
        )
    if result.format_string.startswith("multiple_users"):
        return (
            "an intermediate result of the pattern is also used outside it, or returned, so "
            "fusing would lose it"
        )
    return ""


def _names(ops: Any) -> str:
    return ", ".join(sorted(display_op_name(op.name()) for op in ops))

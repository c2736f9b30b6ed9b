"""Generates docs/known-bugs.md and harness/diagnose/catalogue.json from cases/known_bugs."""

from __future__ import annotations

import ast
import importlib
import inspect
import json
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.api.case import REGISTRY
from harness.diagnose.catalogue import Entry, Occurrence
from harness.diagnose.features import FEATURES

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "cases" / "known_bugs"
NO_MARKS: dict[str, Any] = {
    **{name: [] for name in ("stages", "features", "ops", "dtypes")},
    **dict.fromkeys(("code", "traced", "values", "about"), ""),
}
PARTS = ("inputs", "bug", "workaround")

INTRODUCTION = """\
<!-- Generated from cases/known_bugs by `./nox -s catalogue`. Edit the cases. -->

# Known bugs in torch

Each entry is a file in `cases/known_bugs/` with a case that shows the bug and a case that runs the
workaround. A failure with the marks of an entry says that it
[looks like it](blame.md#looks-like).

Each bug has run on the CPU with torch 2.8, 2.11, 2.13 and 2.16, and each workaround with 2.13.
Where a range starts or ends between two of those, the true boundary may lie at an earlier release.
Where no report was found, a model searched a stored copy of torch's issues and pull requests in
December 2026, and judged from excerpts. One may exist all the same.
A program is adapted from its report, so compare them before you add to the report. `add_100(x)` and
`add_100_and_triple(x, y)` are custom ops that write their arguments in place.
"""


def modules() -> list[ModuleType]:
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    found = [importlib.import_module(path.stem) for path in sorted(FOLDER.glob("*.py"))]
    return [module for module in found if hasattr(module, "BUGS")]


def entry_of(module: ModuleType) -> Entry:
    marks = NO_MARKS | module.MARKS
    if unknown := set(marks["features"]) - set(FEATURES):
        raise ValueError(f"{module.__name__} names features that do not exist: {sorted(unknown)}")
    return Entry(
        name=module.__name__,
        title=_paragraphs(module)[0],
        url=module.URL,
        workaround=_paragraphs(module.workaround)[0],
        occurrences=[
            Occurrence(str(bug.versions), bug.modes, list(bug.kinds)) for bug in module.BUGS
        ],
        **marks,
    )


def generated() -> dict[Path, str]:
    entries = {module: entry_of(module) for module in modules()}
    page = [INTRODUCTION, "| Bug | What goes wrong |", "|---|---|"]
    page += [f"| [{each.name}](#{each.name}) | {each.title} |" for each in entries.values()]
    for module, entry in entries.items():
        page += _section(module, entry)
    data = json.dumps(list(map(asdict, entries.values())), indent=1)
    return {
        ROOT / "docs" / "known-bugs.md": "\n".join(page) + "\n",
        ROOT / "harness" / "diagnose" / "catalogue.json": data + "\n",
    }


def _section(module: ModuleType, entry: Entry) -> Iterator[str]:
    report = f"Report: <{entry.url}>" if entry.url else "No upstream report was found."
    if nearest := getattr(module, "NEAREST", ""):
        report += f" This one may have the same cause: <{nearest}>"
    yield f"\n## {entry.name}\n"
    yield textwrap.fill(" ".join(_paragraphs(module)), 100) + f"\n{report}\n"
    code = "\n\n\n".join([*_helpers(module), _code(module.inputs), _code(module.bug)])
    yield f"```python\n{code}\n```\n"
    yield "| torch | Modes | Fails as |\n|---|---|---|"
    for each in entry.occurrences:
        modes = [each.modes] if isinstance(each.modes, str) else each.modes or ["all"]
        yield f"| {each.versions or 'all'} | {', '.join(modes)} | {' or '.join(each.kinds)} |"
    yield "\n" + textwrap.fill(f"**Workaround.** {entry.workaround}", 100)
    (case,) = (each for each in vars(module)[REGISTRY] if each.target is module.workaround)
    if case.specs[0].inputs[0].factory is module.inputs and _body(module.bug) != _body(case.target):
        yield f"\n```python\n{_code(module.workaround)}\n```"


def _helpers(module: ModuleType) -> Iterator[str]:
    source = inspect.getsource(module)
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in PARTS:
            start = min(each.lineno for each in (node, *node.decorator_list))
            yield "\n".join(source.splitlines()[start - 1 : node.end_lineno])


def _paragraphs(documented: object) -> list[str]:
    return [" ".join(each.split()) for each in (inspect.getdoc(documented) or "").split("\n\n")]


def _code(function: Callable[..., object]) -> str:
    """Without its decorator and docstring."""
    source = inspect.getsource(function)
    syntax = ast.parse(source).body[0]
    assert isinstance(syntax, ast.FunctionDef | ast.ClassDef)
    first = syntax.body[1 if ast.get_docstring(syntax) else 0]
    lines = source.splitlines()
    return "\n".join([lines[syntax.lineno - 1], *lines[first.lineno - 1 :]]).rstrip()


def _body(function: Callable[..., object]) -> str:
    return _code(function).partition("\n")[2]


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")

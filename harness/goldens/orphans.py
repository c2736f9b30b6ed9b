"""Finds golden files whose case is gone: from what is declared, never from what ran."""

import ast
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.goldens.certainty import declares_plainly
from harness.goldens.paths import SUFFIX, possible_sources
from harness.goldens.text import MAGIC
from harness.model.watch_options import GOLDEN_FOLDER

_BRANCHES = ast.If | ast.Try | ast.With | ast.For | ast.While | ast.Match


@dataclass(frozen=True)
class Orphan:
    file: Path
    # False if its module may declare other cases elsewhere, as for a GPU that this machine lacks.
    is_certain: bool


def find_orphans(
    project: Path, claimed: Collection[Path], declared: Mapping[Path, Collection[str]]
) -> Iterator[Orphan]:
    """Finds the orphans. `declared` has the cases of each module that this run imported."""
    for golden in sorted((project / "goldens").rglob(f"*{SUFFIX}")):
        is_watched = golden.is_relative_to(project / "goldens" / GOLDEN_FOLDER)
        if golden in claimed or is_watched or not is_ours(golden):
            continue
        sources = [path for path in possible_sources(golden, project) if path.is_file()]
        verdicts = [_is_gone(golden, source, declared.get(source)) for source in sources]
        if False not in verdicts:
            yield Orphan(golden, all(verdicts))


def is_ours(golden: Path) -> bool:
    try:
        with golden.open("rb") as file:
            start = file.read(400)
        return MAGIC in start.decode(json.detect_encoding(start), "replace")
    except OSError:
        return False


def _is_gone(golden: Path, source: Path, names: Collection[str] | None) -> bool | None:
    """Whether the golden's case is gone from this source file; None if there is no telling."""
    try:
        module = ast.parse(source.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return False
    if names is None:  # Not selected, skipped, or failed to import: only its text can tell.
        return not any(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.walk(module))
    branching = [statement for statement in module.body if isinstance(statement, _BRANCHES)]
    nodes = [node for statement in branching for node in ast.walk(statement)]
    for name in set(map(_name_in, nodes)) - {"", *names}:
        if f"{golden.stem}-".startswith((f"{name}-", f"{name}~")):
            return False
    return declares_plainly(source) or None


def _name_in(node: ast.AST) -> str:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Name(id=name, ctx=ast.Store()):
            return name
        case ast.keyword(arg="name", value=ast.Constant(value=str(name))):
            return name
    return ""

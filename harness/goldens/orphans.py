"""Finds golden files whose case is gone: from what is declared, never from what ran."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from harness.goldens.files import decode
from harness.goldens.paths import SUFFIX, possible_sources
from harness.goldens.text import MAGIC


def find_orphans(
    project: Path, claimed: Collection[Path], declared: Mapping[Path, Collection[str]]
) -> Iterator[Path]:
    """`declared` has the names of the cases in each module that this run imported."""
    for golden in sorted((project / "goldens").rglob(f"*{SUFFIX}")):
        if golden in claimed or not _is_ours(golden):
            continue
        sources = [path for path in possible_sources(golden, project) if path.is_file()]
        if not any(_may_declare(source, golden, declared.get(source)) for source in sources):
            yield golden


def _is_ours(golden: Path) -> bool:
    try:
        return MAGIC in decode(golden.read_bytes())[:200]
    except (OSError, UnicodeError):
        return False


def _may_declare(source: Path, golden: Path, names: Collection[str] | None) -> bool:
    try:
        code = source.read_bytes()
        if names is None:  # Not selected, skipped, or failed to import.
            return bool(re.search(rb"harness|\bcase\b", code))
        conditional = _conditional_names(ast.parse(code)) - set(names)
    except (OSError, SyntaxError):
        return True
    # A case under `if torch.cuda.is_available():` is not gone on a laptop.
    return re.split(r"[-~]", golden.stem)[0] in conditional


def _conditional_names(module: ast.Module) -> set[str]:
    names = set()
    for statement in module.body:
        if isinstance(statement, ast.If | ast.Try | ast.With | ast.For | ast.Match):
            for node in ast.walk(statement):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    names.add(node.name)
                elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    names.add(node.id)
                elif isinstance(node, ast.keyword) and node.arg == "name":
                    names.add(ast.unparse(node.value).strip("'"))
    return names

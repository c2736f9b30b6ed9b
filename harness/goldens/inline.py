"""Rewrites the string of an `expecttest.Expect(...)` in its source file.

expecttest's own rewriting truncates the file in place, takes only ASCII and converts newlines.
"""

from __future__ import annotations

import ast
import codecs
import io
import re
import textwrap
import tokenize


class InlineError(ValueError):
    pass


def replace_literal(source: bytes, line: int, old: str, new: str) -> bytes:
    """Replaces the literal `old` in the call that starts on `line`, and no other byte."""
    try:
        encoding = tokenize.detect_encoding(io.BytesIO(source).readline)[0]
        text = source.decode(encoding)
        literal = _find_literal(ast.parse(text), line, old)
    except (SyntaxError, UnicodeError) as error:
        raise InlineError(f"the file no longer parses: {error}") from None
    # Columns count UTF-8 bytes, and only \n, \r\n and \r end a line.
    lines = text.encode().splitlines(keepends=True)
    assert literal.end_lineno is not None and literal.end_col_offset is not None
    first, last = lines[literal.lineno - 1], lines[literal.end_lineno - 1]
    indent = re.match(rb"[ \t]*", first)
    assert indent
    replacement = _literal(new, indent[0].decode())
    if first.endswith(b"\r\n"):
        replacement = replacement.replace("\n", "\r\n")
    lines[literal.lineno - 1 : literal.end_lineno] = [
        first[: literal.col_offset] + replacement.encode() + last[literal.end_col_offset :]
    ]
    return codecs.encode(b"".join(lines).decode(), encoding, "backslashreplace")


def _find_literal(tree: ast.Module, line: int, old: str) -> ast.Constant:
    found = [
        argument
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and line in (call.lineno, call.func.end_lineno)
        for argument in [
            *call.args,
            *(item.value for item in call.keywords if item.arg == "expected"),
        ]
        if isinstance(argument, ast.Constant) and argument.value == old
    ]
    if len(found) != 1:
        raise InlineError(
            "the line needs exactly one Expect with a plain string literal, unchanged since the "
            "run began"
        )
    return found[0]


def _literal(text: str, indent: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    return f'"""\n{textwrap.indent(escaped, indent)}{indent}"""'

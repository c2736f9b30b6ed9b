"""Rewrites the string of an `expecttest.Expect(...)` in its source file.

expecttest's own rewriting truncates the file in place, takes only ASCII and converts newlines.
"""

import ast
import codecs
import functools
import hashlib
import io
import re
import textwrap
import tokenize


class InlineError(ValueError):
    pass


def find_ordinal(source: bytes, line: int, text: str) -> int | None:
    """Which of the file's `Expect` literals is `text` on `line`. None unless exactly one is.

    Lines will not do for finding it again: expecttest moves them while the tests run.
    """
    found = [
        ordinal
        for ordinal, (call, literal) in enumerate(_literals(_decode(source)[0]))
        if line in (call.lineno, call.func.end_lineno) and literal.value == text
    ]
    return found[0] if len(found) == 1 else None


def read_literals(source: bytes) -> list[tuple[int, str]]:
    """The line and the text of each `Expect` literal."""
    return [(call.lineno, str(each.value)) for call, each in _literals(_decode(source)[0])]


@functools.lru_cache(maxsize=1)
def skeleton(source: bytes) -> str:
    """Stays the same while nothing but the texts of the `Expect` literals is edited."""
    text = _decode(source)[0]
    places = {(literal.lineno, literal.col_offset) for _, literal in _literals(text)}
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and (node.lineno, node.col_offset) in places:
            node.value = ""
    return hashlib.sha256(ast.dump(tree).encode(errors="replace")).hexdigest()


def replace_literal(source: bytes, ordinal: int | None, old: str, new: str) -> bytes:
    """Changes no other byte."""
    if ordinal is None:
        raise InlineError("it must be a plain string literal, in the only Expect of its line")
    text, encoding = _decode(source)
    literals = [literal for _, literal in _literals(text)]
    if ordinal >= len(literals) or literals[ordinal].value != old:
        raise InlineError("the string was edited during the run")
    literal = literals[ordinal]
    # Columns count UTF-8 bytes, and only \n, \r\n and \r end a line.
    lines = text.encode().splitlines(keepends=True)
    assert literal.end_lineno is not None and literal.end_col_offset is not None
    first, last = lines[literal.lineno - 1], lines[literal.end_lineno - 1]
    indent = re.match(rb"[ \t]*", first)
    assert indent
    replacement = _format_literal(new, indent[0].decode())
    if first.endswith(b"\r\n"):
        replacement = replacement.replace("\n", "\r\n")
    lines[literal.lineno - 1 : literal.end_lineno] = [
        first[: literal.col_offset] + replacement.encode() + last[literal.end_col_offset :]
    ]
    return codecs.encode(b"".join(lines).decode(), encoding, "backslashreplace")


def _decode(source: bytes) -> tuple[str, str]:
    try:
        encoding = tokenize.detect_encoding(io.BytesIO(source).readline)[0]
        return source.decode(encoding), encoding
    except (SyntaxError, UnicodeError) as error:
        raise InlineError(f"the file cannot be decoded: {error}") from None


def _literals(text: str) -> list[tuple[ast.Call, ast.Constant]]:
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError as error:
        raise InlineError(f"the file no longer parses: {error}") from None
    aliases = [node for node in nodes if isinstance(node, ast.alias) and node.name == "Expect"]
    names = {"Expect", *(alias.asname for alias in aliases)}
    found = [
        (call, argument)
        for call in nodes
        if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] in names
        for argument in [*call.args, *(item.value for item in call.keywords)]
        if isinstance(argument, ast.Constant) and isinstance(argument.value, str)
    ]
    return sorted(found, key=lambda pair: (pair[1].lineno, pair[1].col_offset))


def _format_literal(text: str, indent: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    return f'"""\n{textwrap.indent(escaped, indent)}{indent}"""'

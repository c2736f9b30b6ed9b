"""Breaks the long lines of canonical text, and joins them again."""

import re
from collections.abc import Iterator

from harness.graphs.parse import STRING

WIDTH = 120
_INDENT = " " * 4
_PUNCTUATION = re.compile(rf"{STRING}|[()\[\]{{}},]")
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")
_TOO_SHORT = 16  # Brackets that hold less, as those of `result[1]`, are not worth three lines.


def wrapped(line: str) -> Iterator[str]:
    """The line, or its last brackets opened up: their items on one line, or on one each."""
    text = line.lstrip()
    if len(line) <= WIDTH or text.startswith("#") or not (parts := _split(text)):
        yield line
        return
    (head, items, tail), indent = parts, line[: -len(text)]
    together = indent + _INDENT + ", ".join(items)
    is_signature = head.startswith("def ")
    yield indent + head
    if len(together) <= WIDTH and not is_signature and head != "return (":
        yield together
    else:
        for item in (f"{indent}{_INDENT}{each}," for each in items):
            yield from [item] if is_signature else wrapped(item)  # A type stays whole.
    yield indent + tail


def signature_parts(header: str) -> tuple[str, list[str]]:
    """A `def` line's text up to its bracket, and its parameters."""
    head, parameters, _ = _split(header, 0) or (header, [], "")
    return head, parameters


def _split(text: str, least: int = _TOO_SHORT) -> tuple[str, list[str], str] | None:
    """The text before, inside and after the brackets that end it."""
    end = len(text.rstrip(",:")) - 1
    cuts: list[list[int]] = []  # For each open bracket, its place and those of its commas.
    for found in _PUNCTUATION.finditer(text):
        if found[0] in _OPENING:
            cuts.append([found.start()])
        elif found[0] == "," and cuts:
            cuts[-1].append(found.start())
        elif found[0] in _CLOSING and cuts:
            places = cuts.pop()
            if found.start() == end and end - places[0] > least:
                spans = zip(places, [*places[1:], end], strict=True)
                items = (text[start + 1 : stop].strip() for start, stop in spans)
                return text[: places[0] + 1], list(filter(None, items)), text[end:]
    return None


def unwrapped(text: str) -> Iterator[tuple[range, str]]:
    """Each statement on one line without its indentation, and the lines on which it stood."""
    start, depth, parts = 0, 0, list[str]()
    lines = text.split("\n")
    for number, line in enumerate(map(str.strip, lines), 1):
        if depth and line.startswith(_CLOSING):
            depth -= 1
            parts[-1] = parts[-1].removesuffix(", ")
        depth += line.endswith(_OPENING) and not line.startswith("#")
        parts.append(line + " " * line.endswith(","))
        if not depth or number == len(lines):
            if joined := "".join(parts).strip():
                yield range(start, number), joined
            start, parts = number, []

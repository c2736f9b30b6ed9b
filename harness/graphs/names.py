"""Turns numbered canonical text into format 2, whose names stay when other statements change.

A value is named after its op. As in hand-written code, a name is used again once its value is dead.
A value that would be shadowed before then gets a suffix, from as little of its surroundings as
tells it apart: the less a name depends on, the fewer changes reach it.
"""

import itertools
import keyword
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from harness.graphs.diff.statements import (
    ARITHMETIC,
    DEF,
    GETITEM,
    INPUT,
    ORIGIN,
    GraphStatement,
    read_statements,
)
from harness.graphs.parse import STRING, UnreadableGraphError, parse_expression
from harness.graphs.types import SYMBOL, UNBACKED, ordered_operands, respelled
from harness.graphs.wrapping import signature_parts, wrapped

# A string, or a name that is neither an attribute nor a keyword argument.
_WORD = re.compile(rf"{STRING}|(?<![\w.])[^\W\d]\w*\b(?!=)")
_ANNOTATED = re.compile(r"(\w+: )(.+?)( = .*|)")
_MODULES = ("torch", "math", "operator", "self", "_")
_DEPTHS = (1, 3)  # How many statements back a suffix looks, when nothing nearer will do.


def restyled(numbered: str) -> str:
    """The text of one or more graphs with stable names, and its long lines wrapped."""
    return "\n\n".join(map(_restyled_graph, numbered.split("\n\n")))


def _restyled_graph(text: str) -> str:
    lines, statements = text.split("\n"), read_statements(text)
    namer = _Namer(statements)
    symbols = namer.unbacked_symbols()

    def renumbered(text: str) -> str:
        return ordered_operands(UNBACKED.sub(lambda old: symbols.get(old[0], old[0]), text))

    def renamed(text: str, names: Mapping[str, str]) -> str:
        parts = _ANNOTATED.fullmatch(text)
        head, annotation, rest = parts.groups() if parts else ("", "", text)
        head, rest = (_WORD.sub(lambda x: names.get(x[0], x[0]), each) for each in (head, rest))
        return head + (respelled(annotation, renumbered) if symbols else annotation) + rest

    for _, group in itertools.groupby(range(len(statements)), lambda at: statements[at].function):
        indices = list(group)
        names = symbols | namer.names(indices)
        for number in {statements[at].line for at in indices}:
            line = lines[number].lstrip()
            indent = lines[number][: -len(line)]
            if line.startswith("def "):
                head, parameters = signature_parts(line)
                line = f"{head}{', '.join(renamed(each, names) for each in parameters)}):"
            elif not line.startswith("#"):
                line = renamed(line, names)
            lines[number] = indent + line
    return "\n".join(part for line in lines for part in wrapped(line))


class _Namer:
    def __init__(self, statements: Sequence[GraphStatement]) -> None:
        self._statements = statements
        forms = (each.form for each in statements if each.callee not in (DEF, ORIGIN))
        self._reserved = set(_WORD.findall(" ".join(forms)))  # The user's names, and torch's.
        self._readers: list[list[int]] = [[] for _ in statements]
        for index, each in enumerate(statements):
            for operand in each.operands:
                self._readers[operand].append(index)
        # What each statement is by itself, and then with what it reads, ever further back.
        own = [_digest(each.form, UNBACKED.sub("u", each.type)) for each in statements]
        self._contexts = [own]
        for _ in range(max(_DEPTHS)):
            last = self._contexts[-1]
            rows = zip(own, statements, strict=True)
            self._contexts.append([_digest(x, *(last[at] for at in y.operands)) for x, y in rows])
        # In a model, the input that came into use last is a weight of the statement's own layer.
        self._anchors: list[tuple[int, int]] = []
        for index, each in enumerate(statements):
            first_use = next(iter(self._readers[index]), 0)
            anchors = [self._anchors[at] for at in each.operands]
            if each.callee == INPUT:
                anchors.append((first_use, index))
            self._anchors.append(max(anchors, default=(0, each.function)))
        self._names: dict[int, str] = {}

    def names(self, function: Sequence[int]) -> dict[str, str]:
        """The new names of one function's values, by their old ones."""
        named = [at for at in function if self._statements[at].name]
        inputs = [at for at in named if self._statements[at].callee == INPUT]
        unnamed = [at for at in inputs if not self._statements[at].form]
        self._assign(unnamed, self._for_input, lambda _: math.inf)
        self._reserved |= {self._names[at] for at in unnamed}
        values = [at for at in named if self._statements[at].callee != INPUT]
        self._assign(values, self._for_value, lambda at: max(self._readers[at], default=at))
        self._reserved -= {self._names[at] for at in unnamed}
        return {self._statements[at].name: self._names[at] for at in (*unnamed, *values)}

    def _assign(
        self,
        indices: Sequence[int],
        candidates: Callable[[int], Iterable[str]],
        last_use: Callable[[int], float],
    ) -> None:
        """Gives each value the first candidate that no other value wants while it is alive."""
        wanted_at: dict[str, float] = {}
        for index in reversed(indices):
            end = last_use(index)
            for name in candidates(index):
                is_free = wanted_at.get(name, math.inf) >= end and not self._is_reserved(name)
                wanted_at[name] = index
                if is_free:
                    break
            else:
                counted = (f"{name}_{number}" for number in itertools.count(1))
                name = next(each for each in counted if wanted_at.get(each, math.inf) >= end)
                wanted_at[name] = index
            self._names[index] = name

    def _is_reserved(self, name: str) -> bool:
        return name in self._reserved or keyword.iskeyword(name) or bool(SYMBOL.fullmatch(name))

    def _for_value(self, index: int) -> Iterator[str]:
        stem, own = _stem(self._statements[index]), self._contexts[0][index]
        yield stem
        yield _suffixed(stem, own)
        anchor = self._anchor(index)
        yield _suffixed(stem, own, anchor)
        yield from (_suffixed(stem, anchor, self._contexts[depth][index]) for depth in _DEPTHS)

    def _for_input(self, index: int) -> Iterator[str]:
        own = self._contexts[0][index]
        yield _suffixed("arg", own)
        # To look further would not tell a model's layers apart, and would shift their counts.
        for reader in self._readers[index][:1]:
            position = self._statements[reader].operands.index(index)
            yield _suffixed("arg", own, position, self._contexts[0][reader])

    def _anchor(self, index: int) -> str:
        _, anchor = self._anchors[index]
        each = self._statements[anchor]
        return "" if each.callee == DEF else self._names.get(anchor, each.form)

    def unbacked_symbols(self) -> dict[str, str]:
        """New numbers for the data-dependent sizes, each from the statement that brings it in."""
        symbols: dict[str, str] = {}
        taken: set[int] = set()
        for index, each in enumerate(self._statements):
            for old in UNBACKED.findall(f"{each.type} {_WORD.sub(_no_string, each.form)}"):
                if old not in symbols:
                    start = _digest(self._contexts[0][index], self._anchor(index)) % 1000
                    taken.add(number := next(n for n in itertools.count(start) if n not in taken))
                    symbols[old] = f"u{number}"
        return symbols


def _no_string(word: re.Match[str]) -> str:
    return word[0] if word[0].isidentifier() else ""


def _stem(statement: GraphStatement) -> str:
    if statement.is_size:
        return "size"
    if statement.callee == GETITEM:
        element = re.fullmatch(r"_\[(\d+)\]", statement.form)
        return f"out{element[1]}" if element else "getitem"
    if statement.callee == ARITHMETIC:
        try:
            name = parse_expression(statement.form).function or statement.form.rpartition(".")[2]
        except UnreadableGraphError:
            name = ""
    else:
        parts = statement.op.split(".")
        name = parts[-1] if parts[0] in _MODULES or len(parts) == 1 else parts[1]
    name = name.strip("_")
    return name if name.isidentifier() else "value"


def _digest(*parts: object) -> int:
    return zlib.crc32(" ".join(map(str, parts)).encode(errors="backslashreplace"))


def _suffixed(stem: str, *parts: object) -> str:
    return f"{stem}_{_digest(*parts) % 0x1000:03x}"

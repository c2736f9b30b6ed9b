"""A generated program as data, and as source."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from harness.engine.generated_code import call_source, run_source
from harness.fuzzing.generated_kernels import op_for
from harness.fuzzing.signatures import parsed

LAYOUTS = ("plain", "offset", "transposed", "strided", "piece", "window")
# How a second call differs: it gets the tensors that the first has left, others, or a layout.
AGAIN, LARGER = "the same tensors", "larger"
LATER_CALLS = (AGAIN, LARGER, *LAYOUTS)
# How an input requires grad. Autograd lets a program write only to one that was computed.
LEAF, COMPUTED = "leaf", "computed"


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...]
    layout: str = "plain"  # Pieces lie side by side in one buffer; a window overlaps its neighbour.
    grad: str = ""  # LEAF or COMPUTED.


@dataclass(frozen=True)
class Form:
    """One way to use tensors. In `template`, `{0}` and `{1}` stand for them."""

    kind: str
    template: str


@dataclass(frozen=True)
class Expr:
    root: str
    steps: tuple[Form, ...] = ()

    def __str__(self) -> str:
        text = self.root
        for step in self.steps:
            text = step.template.format(text)
        return text


# What an op is passed: a tensor, the source of something else, or a list.
Value = Expr | str | tuple["Value", ...]


@dataclass(frozen=True)
class Builtin:
    form: Form
    values: tuple[Expr, ...]
    name: str = ""  # Of its result. With none, it writes to its first value.


@dataclass(frozen=True)
class OpCall:
    schema: str
    values: tuple[Value, ...]  # An empty text leaves an argument at its default.
    name: str = ""


Statement = Builtin | OpCall


@dataclass(frozen=True, repr=False)
class Program:
    """Pass `function` and `inputs` to `check`."""

    arguments: tuple[Input, ...]
    statements: tuple[Statement, ...]
    returned: tuple[Expr, ...]
    later: str = ""  # One of LATER_CALLS, if `inputs` is a sequence.

    @property
    def second_call(self) -> Program:
        """The program with the arguments of its later call alone."""
        arguments = self.arguments
        if self.later == LARGER:
            arguments = tuple(
                replace(x, shape=(*(n + 2 for n in x.shape[:1]), *x.shape[1:])) for x in arguments
            )
        elif self.later in LAYOUTS:
            arguments = tuple(replace(each, layout=self.later) for each in arguments)
        return self.but(arguments=arguments, later="")

    @property
    def schemas(self) -> dict[str, str]:
        """The schemas of the program's ops, by the names that the source gives them."""
        used = dict.fromkeys(each.schema for each in self.statements if isinstance(each, OpCall))
        return {f"op{index}": schema for index, schema in enumerate(used)}

    @property
    def source(self) -> str:
        lines = [self.line(each) for each in self.statements]
        if self.returned:
            lines.append(f"return {', '.join(map(str, self.returned))}")
        names = ", ".join(each.name for each in self.arguments)
        calls = [f"return [{names}]"]
        if self.later:
            anew = [] if self.later == AGAIN else input_lines(self.second_call.arguments)
            calls = [f"yield [{names}]", *anew, f"yield [{names}]"]
        functions = (
            ["def inputs():", *input_lines(self.arguments), *calls],
            [f"def program({names}):", *(lines or ["pass"])],
        )
        return "\n\n\n".join("\n    ".join(each) for each in functions) + "\n"

    @property
    def function(self) -> Callable[..., object]:
        return self._defined("program")

    @property
    def inputs(self) -> Callable[..., object]:
        return self._defined("inputs")

    def _defined(self, name: str) -> Callable[..., object]:
        ops = {name: op_for(schema) for name, schema in self.schemas.items()}
        scope = run_source(self.source, "program", {"torch": torch, **ops})
        return cast(Callable[..., object], scope[name])

    def line(self, statement: Statement) -> str:
        if isinstance(statement, Builtin):
            text = statement.form.template.format(*statement.values)
        else:
            op = next(name for name, schema in self.schemas.items() if schema == statement.schema)
            schema = parsed(statement.schema)
            pairs = zip(schema.arguments, statement.values, strict=True)
            passed = {argument.name: value for argument, value in pairs if value != ""}
            text = call_source(op, *schema.arrange(passed))
        return f"{statement.name} = {text}" if statement.name else text

    def runs_on(self, device: str) -> bool:
        """A kernel that gets no tensor cannot tell where its results belong, and uses the CPU."""
        calls = (each for each in self.statements if isinstance(each, OpCall) and each.name)
        return device == "cpu" or all(any(exprs_in(each.values)) for each in calls)

    def mentions(self, name: str) -> bool:
        return bool(re.search(rf"\b{name}\b(?!=)", self.source.rpartition("):\n")[2]))

    def __repr__(self) -> str:
        return "".join(f"# {name}{schema}\n" for name, schema in self.schemas.items()) + self.source

    def to_bytes(self) -> bytes:
        def encode(item: Any) -> object:
            return {"class": type(item).__name__, **vars(item)}

        return json.dumps(self, default=encode).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Program:
        classes: dict[str, Any] = {
            each.__name__: each for each in (Input, Form, Expr, Builtin, OpCall, Program)
        }

        def frozen(item: object) -> object:
            return tuple(map(frozen, item)) if isinstance(item, list) else item

        def decode(item: dict[str, Any]) -> object:
            return classes[item.pop("class")](**{key: frozen(each) for key, each in item.items()})

        program: Program = json.loads(data, object_hook=decode)
        return program

    def but(self, **changes: Any) -> Program:
        return replace(self, **changes)


def exprs_in(value: Value) -> Iterator[Expr]:
    if isinstance(value, tuple):
        for item in value:
            yield from exprs_in(item)
    elif isinstance(value, Expr):
        yield value


def input_lines(inputs: tuple[Input, ...]) -> list[str]:
    """The statements that make the inputs. No two elements are equal, and none is zero."""
    lines, end = [], 0
    for index, item in enumerate(inputs):
        size, shape = math.prod(item.shape), list(item.shape)

        def numbers(count: int, start: int = 3 + 200 * index, grad: str = item.grad) -> str:
            history = ".requires_grad_().clone()" if grad == COMPUTED else ""
            return f"torch.arange({start}.0, {start + count}.0){history}"

        if item.layout == "offset":
            text = f"{numbers(size + 2)}[2:].view({shape})"
        elif item.layout == "strided":
            text = f"{numbers(2 * size)}[::2].view({shape})"
        elif item.layout == "transposed" and len(shape) > 1:
            shape[0], shape[-1] = shape[-1], shape[0]
            text = f"{numbers(size)}.view({shape}).clone().transpose(0, -1)"
        elif item.layout in ("piece", "window"):
            start = max(end - (item.layout == "window"), 0)
            end = start + size
            text = f"pool[{start}:{end}].view({shape})"
        else:
            text = f"{numbers(size)}.view({shape}).clone()" if len(shape) != 1 else numbers(size)
        is_leaf = item.grad == LEAF or (item.grad and item.layout in ("piece", "window"))
        lines.append(f"{item.name} = {text}" + (".detach().requires_grad_()" if is_leaf else ""))
    is_pooled = any(item.layout in ("piece", "window") for item in inputs)
    return ([f"pool = torch.arange(1003.0, {1005 + end}.0)"] if is_pooled else []) + lines

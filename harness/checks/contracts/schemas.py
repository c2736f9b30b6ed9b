"""Whether torch can functionalize a schema, and which part of it is in the way."""

import re
from collections.abc import Iterator

from harness._torch.ops.library import Schema, is_composite, schema_of, signature_of
from harness._torch.ops.running import functionalizes
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts.rules import breach
from harness.model.findings import Finding


def schema_breaches(call: FrozenCall) -> Iterator[Finding]:
    found = [] if is_composite(call.overload) else list(obstacles(schema_of(call.overload)))
    # Some are allowed after all: by a tag, or by a functionalization kernel of the op's own.
    if found and not functionalizes(call.overload, *call.bind(call.tensors())):
        for code, subject, problem, remedy in found:
            headline = f"has a schema that torch cannot functionalize: {problem}"
            yield breach(call, code, subject, headline, remedy, signature_of(call.overload))


def obstacles(schema: Schema) -> Iterator[tuple[str, str, str, str]]:
    """Yields code, subject, problem and remedy for each part that can't be functionalized."""
    for argument in schema.arguments:
        if argument.mutated and not re.fullmatch(r"(Optional\[|List\[)*Tensor\]*", argument.type):
            yield (
                "mutated_non_tensor",
                argument.name,
                f"`{argument.name}` is marked as mutated, but is no tensor ({argument.type})",
                f"Remove the `!` from `{argument.name}`: only tensors can be mutated.",
            )
        elif argument.aliases and not (schema.mutated or any(r.aliased for r in schema.returns)):
            yield (
                "idle_alias_mark",
                argument.name,
                f"`{argument.name}` has an alias mark, but is neither written nor returned",
                f"Remove the mark from `{argument.name}`, or add `!` to it if the op writes it.",
            )
    for index, item in enumerate([] if schema.returns_nothing else schema.returns):
        name = f"output[{index}]" if len(schema.returns) > 1 else "output"
        if item.aliased and schema.mutated:
            yield (
                "returns_mutated_argument",
                name,
                f"its return `{name}` aliases an argument",
                f"Drop that return (`-> ()`); the caller has `{schema.mutated[0]}` already. A "
                "Python wrapper can return it.",
            )
        elif item.aliased:
            yield (
                "returns_view",
                name,
                f"its return `{name}` is a view of an argument",
                "Return a copy and drop the alias mark, or take the view outside the op.",
            )
        elif schema.mutated and item.type != "Tensor":
            yield (
                "returns_non_tensor",
                name,
                f"it mutates, and its return `{name}` is {item.type}, not Tensor",
                "An op that mutates can return only single tensors: `-> (Tensor, Tensor)`. "
                "Or pass the results in as mutated arguments, or split the op in two.",
            )

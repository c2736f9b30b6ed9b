"""For any schema, a kernel and a fake kernel that honour it, as source and as an op."""

import functools
import hashlib
import inspect
import keyword
from typing import Any

from harness._torch.ops.library import Argument, Op, Return
from harness.api.op import op
from harness.engine.generated_code import run_source
from harness.fuzzing import arithmetic
from harness.fuzzing.signatures import LITERALS, Signature, kernel_obstacles, parsed, unwrap
from harness.model.errors import DeclarationError

_TAKEN = ("arguments", "keywords", "torch", "write", "fill", "blank")


def helper_source() -> str:
    text = inspect.getsource(arithmetic)
    return text[text.index("def ") :]


def op_source(schema: str, name: str) -> str:
    read = parsed(schema)
    names: dict[Argument, str] = {}
    parameters: list[str] = []
    for argument in read.arguments:
        own = argument.name
        is_awkward = keyword.iskeyword(own) or own in _TAKEN
        if argument.keyword_only and is_awkward:
            names[argument] = f"keywords[{own!r}]"
            continue
        if argument.keyword_only and "*" not in parameters:
            parameters.append("*")
        names[argument] = f"{own}_{len(names)}_" if is_awkward else own
        parameters.append(names[argument])
    if any("[" in each for each in names.values()):
        parameters.append("**keywords")
    listed, everything = ", ".join(parameters), f"[{', '.join(names.values())}]"
    body = [f"arguments = {everything}"]
    if written := [name for argument, name in names.items() if argument.mutated]:
        body.append(f"write([{', '.join(written)}], arguments)")
    fake = ""
    if not read.returns_nothing:
        real, promised = (
            ", ".join(
                _result(item, 10 + 2 * at, names, form) for at, item in enumerate(read.returns)
            )
            for form in ("fill(blank(arguments), arguments, {place})", "blank({everything})")
        )
        body.append(f"return {real}")
        fake = f", fake=lambda {listed}: ({promised.replace('{everything}', everything)})"
    lines = [f"@op({str(Signature.of(schema))!r}{fake})", f"def {name}({listed}):"]
    return "\n".join([*lines, *(f"    {line}" for line in body)]) + "\n"


def _result(item: Return, place: int, names: dict[Argument, str], form: str) -> str:
    for argument, name in names.items():
        if item.aliases & argument.aliases:
            is_list = unwrap(item.type)[0] == "List" and unwrap(argument.type)[0] != "List"
            return f"[{name}]" if is_list else name
    return _made(item.type, place, form)


def _made(type_name: str, place: int, form: str) -> str:
    wrapper, inner = unwrap(type_name)
    if wrapper == "List":
        return f"[{_made(inner, place, form)}, {_made(inner, place + 1, form)}]"
    if wrapper:
        return _made(inner, place, form)
    return (
        form.replace("{place}", str(place))
        if inner == "Tensor"
        else LITERALS.get(inner, ("None",))[0]
    )


@functools.cache
def op_for(schema: str) -> Op:
    """An op with this schema. Each write depends on every argument, and the arithmetic is exact."""
    for problem in kernel_obstacles(schema):
        raise DeclarationError(f"No kernel can be made for {schema!r}: {problem}.")
    name = "op_" + hashlib.sha256(schema.encode()).hexdigest()[:8]
    made: Op = run_source(op_source(schema, name), "fuzz", {**_helpers(), "op": op})[name]
    return made


@functools.cache
def _helpers() -> dict[str, Any]:
    """The kernels' helpers, run from their text so that a reproducer copies them."""
    return run_source(inspect.getsource(arithmetic), "fuzz", {})

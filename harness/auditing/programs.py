"""The uses of an op that an audit compiles. They are source, for messages and scripts."""

import itertools
import keyword
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from harness._torch.pytree import tree_leaves, tree_map
from harness.auditing.eager_audit import EagerAudit
from harness.auditing.varied_calls import VariedCall, args_of
from harness.capture.frozen_args import TensorRef
from harness.capture.frozen_call import FrozenCall, Verbatim
from harness.capture.function_op import FunctionOp
from harness.diagnose.reproducer.literals import literal
from harness.engine.generated_code import call_source, run_source
from harness.engine.scenario import Inputs
from harness.engine.target import Target
from harness.variants.dimensions import DIMENSIONS
from harness.variants.inner_sizes import INNER_SIZES
from harness.variants.layouts import UNALIGNED
from harness.variants.leading_sizes import SIZES
from harness.variants.placing import in_buffer
from harness.variants.variant import PATHS, CallArgs, VariantKind, combined

PLAIN, WITH_BACKWARD = "the plain call", "the call and its backward pass"


@dataclass
class AuditProgram:
    title: str
    calls: list[FrozenCall]  # Their tensors are the program's inputs; more than one are its sizes.
    # The statements, in which `{call}` stands for the op's call.
    body: Sequence[str] = ("return {call}",)
    constants: dict[str, object] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return re.sub(r"\W+", "_", self.title).strip("_")

    @property
    def inputs(self) -> list[Inputs]:
        return [
            Inputs(
                lambda call=call: [*call.tracked(call.tensors())[0].values()],
                (),
                {},
                str(call) if many else "",
            )
            for many in [len(self.calls) > 1]
            for call in self.calls
        ]

    @property
    def source(self) -> str:
        call = self.calls[0]
        names = variable_names(call)
        is_function = isinstance(call.op, FunctionOp)
        values = {name: self._argument(x, names, is_function) for name, x in call.values.items()}
        text = call_source("op", *call.schema.arrange(values))
        lines = [line.replace("{call}", text) for line in self.body]
        return "\n    ".join([f"def {self.name}({', '.join(names.values())}):", *lines]) + "\n"

    def function(self, op: Target) -> Target:
        plain = op.target if isinstance(op, FunctionOp) else op
        scope = run_source(self.source, "audit", {"op": plain, **self.constants})
        function: Target = scope[self.name]
        return function

    def _argument(self, value: object, names: dict[str, str], is_function: bool) -> object:
        if is_function and not any(isinstance(each, TensorRef) for each in tree_leaves(value)):
            return self._text(value, names)
        texts = tree_map(lambda each: Verbatim(self._text(each, names)), value)
        if type(value) in (list, tuple, dict) or not is_function or isinstance(value, TensorRef):
            return repr(texts) if is_function else texts
        return self._constant(type(value)) + f"(*{[*texts]!r})"  # A named tuple.

    def _text(self, value: object, names: dict[str, str]) -> str:
        if isinstance(value, TensorRef):
            return names[value.path]
        if (text := literal(value)) is not None and "torch." not in text:
            return text
        return self._constant(value)

    def _constant(self, value: object) -> str:
        known = (name for name, constant in self.constants.items() if constant is value)
        name = next(known, f"CONSTANT_{len(self.constants)}")
        self.constants[name] = value
        return name


def variable_names(call: FrozenCall) -> dict[str, str]:
    names: dict[str, str] = {}
    for path in call.views:
        name = re.sub(r"\W+", "_", path).rstrip("_") or "tensor"
        while keyword.iskeyword(name) or _RESERVED.fullmatch(name) or name in names.values():
            name += "_"
        names[path] = name
    return names


_RESERVED = re.compile(r"op|self|float|output|result|first|before|after|whole_\d+|CONSTANT_\d+")


def programs_for(eager: EagerAudit) -> Iterator[AuditProgram]:
    """Yields the programs that can be made of the variants which the op took in eager."""
    call = replace(eager.call, grads=())
    yield AuditProgram(PLAIN, [call])
    if eager.call.grads:
        yield AuditProgram(WITH_BACKWARD, [eager.call])
    # One that is not surely valid may read memory that differs from run to run.
    valid, args = [each for each in eager.taken if each.is_surely_valid], args_of(call)

    def of_kind(kind: VariantKind) -> Iterator[VariedCall]:
        return (VariedCall.of(call, each, args) for each in valid if each.word == kind.word)

    if call.views:
        offsets = [path for each in valid if each.word == "offset" for path in each.paths]
        yield from _in_other_places(call, args, offsets)
    for each in combined(x for x in valid if x.keeps_values and x.word != UNALIGNED.word):
        title = f"{each.word} inputs" if each.combines else each.title
        yield AuditProgram(title, [VariedCall.of(call, each, args).call])
    for kind, title, most in (
        (SIZES, "other leading sizes", 3),
        (INNER_SIZES, "other inner sizes", 2),
    ):
        # A size of 1 is compiled anew, which one program is enough to show.
        alike = (each.call for each in of_kind(kind) if kind is SIZES or each.variant.size != 1)
        if sizes := [*itertools.islice((x for x in alike if _numbers(x) == _numbers(call)), most)]:
            yield AuditProgram(title, [call, *sizes])
    for varied in itertools.islice(of_kind(DIMENSIONS), 2):
        yield AuditProgram(varied.variant.label.removesuffix(f" for {PATHS}"), [varied.call])


def _numbers(call: FrozenCall) -> list[object]:
    return [each for each in tree_leaves(call.values) if isinstance(each, int | torch.Size)]


def _in_other_places(
    call: FrozenCall, args: CallArgs, take_offsets: list[str]
) -> Iterator[AuditProgram]:
    names = variable_names(call)
    # An op that mutates nothing is tried with its read-only arguments in these places.
    subjects = [path for path in args.movable if path in call.mutated or not call.mutated]
    written = [names[path] for path in call.mutated]
    yield AuditProgram("called twice", [call], ["first = {call}", "return first, {call}"])
    if written:
        copies = f"[{', '.join(f'{name}.clone()' for name in written)}]"
        body = [f"before = {copies}", "result = {call}", f"after = {copies}"]
        yield AuditProgram("read before and after", [call], [*body, "return result, before, after"])
    if subjects:
        cloned = [names[path] for path in subjects]
        body = [*(f"{name} = {name}.clone()" for name in cloned), "result = {call}"]
        returned = ", ".join(["result", *(cloned if written else [])])
        yield AuditProgram("temporaries", [call], [*body, f"return {returned}"])
    if viewed := [path for path in subjects if path in take_offsets]:
        buffers = {path: in_buffer(args.tensors[path]) for path in viewed}
        wide = call.with_values(args.replacing(buffers).values)
        body = [f"{names[path]} = {names[path]}[1]" for path in viewed]
        yield AuditProgram("views of inputs", [wide], [*body, "return {call}"])
        if written:
            wholes = {f"whole_{index}": names[path] for index, path in enumerate(viewed)}
            body = [f"{whole} = {name}.clone()" for whole, name in wholes.items()]
            body += [f"{name} = {whole}[1]" for whole, name in wholes.items()]
            returned = ", ".join(["{call}", *wholes])
            yield AuditProgram("views of temporaries", [wide], [*body, f"return {returned}"])

"""The Hypothesis strategy for programs. It runs each piece in eager as it draws it."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

import hypothesis
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from harness._torch.ops.library import Argument
from harness._torch.patches import Patch
from harness.fuzzing import drawing_schemas, syntax, vocabulary
from harness.fuzzing.drawing_schemas import sometimes
from harness.fuzzing.evaluating import Evaluation, InvalidError, evaluate
from harness.fuzzing.signatures import LITERALS, Signature, has_values, parsed, unsupported, unwrap
from harness.fuzzing.syntax import Builtin, Expr, Form, Input, OpCall, Program, Statement
from harness.model.errors import DeclarationError, points_at_user

_T = TypeVar("_T")
Schemas = str | Sequence[str] | st.SearchStrategy[str] | None

_SHAPES = [(4,), (3, 4), (4,), (3, 4), (3, 3), (6,), (4, 2), (2, 3, 4), (1, 4), (), (0,), (2, 0)]
_SHAPE_WEIGHTS = [*_SHAPES[:8] * 3, *_SHAPES[8:]]
_LAYOUTS = (*["plain"] * 9, "offset", "transposed", "strided", "transposed")
_KINDS = ("op", "name", "write", "name", "op", "combine")
_KINDS_WITH_GRADIENTS = ("name", "combine", "write", "name", "combine", "write", "op")
_ATTEMPTS = 4
_DRAWN, _KEPT_ONE_IN = 120, 4  # For a batch.


@points_at_user
def programs(
    schemas: Schemas = None,
    *,
    max_statements: int = 4,
    overlapping: bool | None = None,
    gradients: bool = False,
) -> st.SearchStrategy[Program]:
    """Programs that are valid in eager, with ops of these schemas, or of generated ones.

    `overlapping` says whether some call passes an op overlapping arguments; None for a few.
    With `gradients`, some inputs require grad.
    """
    if type(max_statements) is not int or max_statements < 1:
        raise DeclarationError(f"max_statements= takes 1 or more; got {max_statements!r}.")
    if not isinstance(gradients, bool):
        raise DeclarationError(f"gradients= takes True or False; got {gradients!r}.")
    needs_op = schemas is not None
    return _programs(schema_strategy(schemas), max_statements, overlapping, needs_op, gradients)


def schema_strategy(schemas: Schemas) -> st.SearchStrategy[str]:
    if schemas is None or isinstance(schemas, st.SearchStrategy):
        return drawing_schemas.schemas() if schemas is None else schemas
    listed = [schemas] if isinstance(schemas, str) else schemas
    if not isinstance(listed, list | tuple) or not listed:
        raise DeclarationError(f"schemas= takes a schema, a list or a strategy; got {schemas!r}.")
    for schema in listed:
        if problems := unsupported(schema):
            raise DeclarationError(f"{schema!r} cannot be fuzzed: {'; '.join(problems)}.")
    return st.sampled_from([str(Signature.of(schema)) for schema in listed])


@st.composite
def _programs(
    draw: st.DrawFn,
    schemas: st.SearchStrategy[str],
    most: int,
    overlapping: bool | None,
    needs_op: bool,
    gradients: bool,
) -> Program:
    may_overlap = draw(sometimes(25)) if overlapping is None else overlapping
    builder = _Builder(draw, schemas, may_overlap, gradients)
    count = builder.pick([each for each in (1, 2, 2, 3, 3, 3, *range(4, most + 1)) if each <= most])
    kinds = [builder.pick(_KINDS_WITH_GRADIENTS if gradients else _KINDS) for _ in range(count)]
    if "op" not in kinds and (needs_op or overlapping or not ("write" in kinds or gradients)):
        kinds[builder.pick(range(count))] = "op"
    for kind in kinds:
        builder.add(kind)
    program = builder.finish()
    hypothesis.assume(program.statements and (program.schemas or not needs_op))
    hypothesis.assume(builder.evaluation.has_overlap or not overlapping)
    if gradients:
        hypothesis.assume((whole := evaluate(program)) and whole.has_gradients)
    return program


@dataclass
class _Builder:
    draw: st.DrawFn
    schemas: st.SearchStrategy[str]
    may_overlap: bool
    gradients: bool
    inputs: list[Input] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._shape = self.pick(_SHAPE_WEIGHTS)
        self._pooled = self.pick(["piece", "piece", "window"]) if self.draw(sometimes(12)) else ""
        self._new_input()

    def pick(self, choices: Sequence[_T]) -> _T:
        return self.draw(st.sampled_from(choices))

    def _new_input(self, is_for_op: bool = False) -> Expr:
        shape = self.pick(_SHAPE_WEIGHTS) if self.draw(sometimes(5)) else self._shape
        name = f"x{len(self.inputs)}"
        layout, grad = self._pooled or self.pick(_LAYOUTS), ""
        if self.gradients and not is_for_op:
            grad = self.pick([syntax.LEAF, syntax.COMPUTED, *([""] if self.inputs else [])])
        self.inputs.append(Input(name, shape, layout, grad))
        self.evaluation = Evaluation(tuple(self.inputs))
        for statement in self.statements:
            self.evaluation.add(statement)
        return Expr(name)

    def add(self, kind: str) -> None:
        schema = self._schema() if kind == "op" else ""
        name = f"t{len(self.statements)}"
        for attempt in range(_ATTEMPTS):
            statement: Statement
            if kind == "op":
                statement = self._call(schema, name, is_plain=attempt == _ATTEMPTS - 1)
            elif kind == "name":
                statement = Builtin(vocabulary.NAMING, (self._derived(),), name)
            else:
                forms = vocabulary.WRITES if kind == "write" else vocabulary.COMBINATIONS
                forms = forms + vocabulary.PRODUCTS * 2 * (self.gradients and kind != "write")
                statement = self._builtin(self.pick(forms), "" if kind == "write" else name)
            with suppress(InvalidError):
                self.evaluation.add(statement, self.may_overlap)
                self.statements.append(statement)
                return

    def _schema(self) -> str:
        earlier = [each.schema for each in self.statements if isinstance(each, OpCall)]
        is_again = bool(earlier) and self.pick([False, True])
        return earlier[-1] if is_again else self.draw(self.schemas)

    def _root(self) -> Expr:
        """Draws a tensor, most often one that the program has touched, so statements interact."""
        used = [expr.root for each in self.statements for expr in syntax.exprs_in(each.values)]
        made = [root for root in self.evaluation.roots if root.startswith("t")]
        return Expr(self.pick([*self.evaluation.roots, *used, *made]))

    def _extended(self, expr: Expr, forms: Sequence[Form]) -> Expr:
        for _ in range(_ATTEMPTS):
            longer = replace(expr, steps=(*expr.steps, self.pick(forms)))
            with suppress(InvalidError):
                self.evaluation.value(longer)
                return longer
        return expr

    def _viewed(self, expr: Expr) -> Expr:
        for _ in range(self.pick([0, 0, 0, 0, 1, 1, 1, 2])):
            expr = self._extended(expr, vocabulary.VIEWS)
        return expr

    def _derived(self) -> Expr:
        forms = self.pick(
            [vocabulary.COPIES, vocabulary.COMPUTED, vocabulary.COPIES, vocabulary.VIEWS]
        )
        expr = self._extended(self._viewed(self._root()), forms)
        return self._viewed(expr) if self.draw(sometimes(4)) else expr

    def _builtin(self, form: Form, name: str) -> Builtin:
        first = self._viewed(self._root())
        if vocabulary.arity(form) == 1:
            return Builtin(form, (first,), name)
        how = self.pick(["new", "old", "itself", "whole"])
        if how == "itself":
            second = self._extended(first, [*vocabulary.COPIES, *vocabulary.COMPUTED])
        elif how == "whole":
            second = self._root()
        else:
            second = replace(self._new_input() if how == "new" else self._root(), steps=first.steps)
        return Builtin(form, (first, second), name)

    def _call(self, schema: str, name: str, is_plain: bool) -> OpCall:
        """Draws a call. With `is_plain`, each tensor is a new input, which always works."""
        taken: list[Expr] = []

        def tensor(is_written: bool) -> Expr:
            if is_plain:
                return self._new_input(is_for_op=True)
            if taken and not self.may_overlap and not self.draw(sometimes(3)):
                taken.append(self._viewed(self._new_input(is_for_op=True)))
            elif not is_written and self.draw(sometimes(3)):
                taken.append(self._derived())
            else:
                taken.append(self._viewed(self._root()))
            return taken[-1]

        def value(argument: Argument, type_name: str) -> syntax.Value:
            wrapper, inner = unwrap(type_name)
            if wrapper == "Optional":
                is_none = not has_values(inner) or self.draw(sometimes(3))
                return "None" if is_none else value(argument, inner)
            if wrapper == "List":
                length = argument.length or self.pick([1, 2, 2, 2, 3, 0])
                return tuple(value(argument, inner) for _ in range(length))
            if inner == "Tensor":
                return tensor(argument.mutated)
            sized = [f"{self.inputs[0].name}.numel()"] if inner == "SymInt" else []
            return self.pick([*LITERALS[inner], *sized * 2])

        read = parsed(schema)
        values = tuple(
            "" if each.has_default and self.draw(sometimes(3)) else value(each, each.real_type)
            for each in read.arguments
        )
        return OpCall(schema, values, "" if read.returns_nothing else name)

    def finish(self) -> Program:
        made = [Expr(root) for root in self.evaluation.roots if root.startswith("t")]
        returned = [each for each in made if not self.draw(sometimes(4))]
        if self.draw(st.booleans()):
            returned.append(
                self._derived() if self.draw(st.booleans()) else self._viewed(self._root())
            )
        program = Program(tuple(self.inputs), tuple(self.statements), tuple(returned))
        # A piece that nothing uses still places the next one.
        used = (each for each in self.inputs if self._pooled or program.mentions(each.name))
        return program.but(arguments=tuple(used))


def batch(strategy: st.SearchStrategy[Program], seed: str) -> list[Program]:
    """Draws programs from the strategy, the same ones for the same seed."""
    drawn: list[Program] = []

    @hypothesis.seed(zlib.crc32(seed.encode()))
    @hypothesis.settings(
        max_examples=_DRAWN,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def collect(program: Program) -> None:
        drawn.append(program)

    # Hypothesis mixes in numbers from whichever of the project's modules are loaded by now.
    with Patch.CONSTANTS.replace(getattr(providers, "Constants", set)):
        collect()
    # Its first examples are the smallest, and neighbours are often variations of each other.
    return list(dict.fromkeys(drawn[::-1]))[::_KEPT_ONE_IN]

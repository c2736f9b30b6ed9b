"""Generated schemas, kernels and programs are what they claim to be."""

import hypothesis
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import DeclarationError, fuzz
from harness._torch.ops.running import functionalizes
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts.examining import examine
from harness.checks.contracts.of_case import check_contracts
from harness.diagnose.features import FEATURES
from harness.diagnose.tracing import Trace
from harness.engine.generated_code import run_source
from harness.fuzzing.drawing_programs import batch
from harness.fuzzing.evaluating import evaluate
from harness.fuzzing.program_trial import ProgramTrial
from harness.fuzzing.shrinking import shrink
from harness.fuzzing.signatures import LITERALS, Signature, parsed, unwrap
from harness.model.modes import matrix
from harness.strategies import Program, op_for, programs, schemas, traits, unsupported


def examples(number):
    return hypothesis.settings(
        max_examples=number,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def a_cell(program):
    return ProgramTrial(fuzz(), program, matrix()[0]).cell


def a_call(schema):
    def value(type_name):
        wrapper, inner = unwrap(type_name)
        if wrapper:
            return [value(inner), value(inner)] if wrapper == "List" else value(inner)
        return torch.randn(3) if inner == "Tensor" else eval(LITERALS[inner][0])

    values = {each.name: value(each.real_type) for each in parsed(schema).arguments}
    return FrozenCall.of(op_for(schema), (), values)


@examples(60)
@given(schemas(functionalizable=None))
def test_the_harness_predicts_which_schemas_torch_functionalizes(schema):
    # torch takes these names, and then trips over them. The catalogue has them.
    hypothesis.assume(not {"self", "from"} & {each.name for each in parsed(schema).arguments})
    call = a_call(schema)
    assert functionalizes(call.op, *call.bind(call.tensors())) == (not unsupported(schema))
    assert str(Signature.of(schema)) == schema


@examples(40)
@given(schemas())
def test_a_generated_op_keeps_its_contract(schema):
    hypothesis.assume("self" not in {each.name for each in parsed(schema).arguments})
    assert not list(map(str, examine(a_call(schema))))


def test_each_write_depends_on_every_argument_and_its_place():
    op = op_for("(Tensor(a!)[] out, Tensor a, Tensor b, int n, str s) -> Tensor")

    def written(a, b, n=1, s="x"):
        out = [torch.ones(3), torch.ones(3)]
        return torch.cat([op(out, torch.tensor(a), torch.tensor(b), n, s), *out]).tolist()

    base = written([1.0, 2.0], [3.0])
    assert len(set(base)) == 9 and all(number == int(number) for number in base)
    for other in (
        written([2.0, 1.0], [3.0]),
        written([3.0], [1.0, 2.0]),
        written([1.0, 2.0], [3.0], n=2),
        written([1.0, 2.0], [3.0], s="y"),
    ):
        assert all(one != two for one, two in zip(base, other, strict=True))


@examples(100)
@given(programs(overlapping=False))
def test_a_program_runs_in_eager_and_survives_storage(program):
    program.function(*program.inputs())
    assert Program.from_bytes(program.to_bytes()) == program
    assert len(program.statements) <= 4 and "overlapping arguments" not in traits(program)


@examples(20)
@given(programs(gradients=True))
def test_a_program_with_gradients_has_a_backward_pass(program):
    assert evaluate(program).has_gradients
    assert any(each.requires_grad for each in program.inputs())
    assert Program.from_bytes(program.to_bytes()) == program


@examples(5)
@given(programs(overlapping=True))
def test_overlapping_arguments_are_labelled(program):
    assert "overlapping arguments" in traits(program)


@pytest.mark.parametrize(
    "schema",
    [
        "ns::name.out( Tensor! out, Tensor[](b!) more, str mode='a,b', int[2] k=[1,2] ) ->()",
        "(Tensor?[](a!) xs, Scalar? s, Generator? g, Device d, str[][] t, *, bool from) -> Tensor",
        "(Tensor x, SymInt[]? sizes) -> (Tensor, Tensor?, Tensor[])",
    ],
)
@examples(3)
@given(data=st.data())
def test_a_given_schema_gets_programs(schema, data):
    program = data.draw(programs(schema))
    assert set(program.schemas.values()) == {str(Signature.of(schema))}
    assert not check_contracts(a_cell(program)).findings


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ("(Tensor! x, int!? n) -> ()", "`n` is marked as mutated"),
        ("(Tensor! x, int n, int n) -> ()", "two arguments are named `n`"),
        ("(Tensor! x, Stream s) -> ()", "no value can be made for `s`"),
        ("(Tensor x) -> bool", "it returns bool"),
        ("(Tensor x -> ()", "does not parse"),
        ("nonsense", "A schema looks like"),
    ],
)
def test_a_schema_that_cannot_be_fuzzed_says_why(schema, text):
    with pytest.raises(DeclarationError, match=text):
        programs(schema)


def test_text_in_a_schema_stays_text():
    op = op_for("""(Tensor(a!) x, str s="\\"); raise SystemExit #") -> ()""")
    assert op(torch.ones(2)) is None


def test_a_seed_gives_the_same_programs():
    first = batch(programs(), "1")
    run_source("LOADED_SINCE = 4711", "other", {})
    assert first == batch(programs(), "1") != batch(programs(), "2")


def test_shrinking_leaves_what_the_failure_needs():
    def fails(program):
        return {"op", "transpose"} <= traits(program)

    found = [each for seed in "123" for each in batch(programs(), seed) if fails(each)]
    assert found
    for program in found:
        small = shrink(program, fails)
        assert evaluate(small) and len(small.statements) <= 2
        assert traits(small) <= {"op", "transpose", "tensor list", "computed", "write", "index"}


@examples(100)
@given(programs())
def test_every_catalogued_pattern_can_be_looked_for_in_any_program(program):
    trace = Trace.of(a_cell(program))
    assert {has(trace) for has in FEATURES.values()} <= {True, False}

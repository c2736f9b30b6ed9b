"""Format 2's names and wrapping."""

import difflib
import random

import pytest

from harness.graphs.diff.edits import changes_between
from harness.graphs.diff.rows import side_by_side, unified
from harness.graphs.diff.statements import read_statements
from harness.graphs.names import restyled
from harness.graphs.wrapping import WIDTH

TYPE = "f32[4][1]"


def numbered(steps, returned=(-1,), inputs=("x", "y")):
    """Each step is an op and its operands: an input's name, or how many steps back it reads."""
    lines = [f"def f({', '.join(f'{name}: {TYPE}' for name in inputs)}):"]
    for at, (op, *operands) in enumerate(steps):
        names = [
            x if isinstance(x, str) else f"t{at - x}" if x <= at else inputs[0] for x in operands
        ]
        lines.append(f"    t{at}: {TYPE} = aten.{op}({', '.join(names)})")
    results = ", ".join(f"t{at % len(steps)}" for at in returned)
    return "\n".join([*lines, f"    return ({results})"])


def changed_lines(before, after):
    lines = difflib.unified_diff(*(restyled(each).split("\n") for each in (before, after)), n=0)
    return [line for line in list(lines)[2:] if line[0] in "+-"]


def flow(text):
    return [(each.type, each.form, each.operands) for each in read_statements(text)]


def chain(seed):
    ops = random.Random(seed).choices(["sin", "cos", "relu", "neg"], k=60)
    return [(op, 1) for op in ops]


def test_a_value_is_named_after_its_op_until_another_needs_the_name():
    text = restyled(numbered([("sin", "x"), ("sin", 1), ("sin", "y"), ("add.Tensor", 1, 2)]))
    names = [each.name for each in read_statements(text)][3:-1]
    assert [name.partition("_")[0] for name in names] == ["sin", "sin", "sin", "add"]
    assert ["_" in name for name in names] == [False, True, False, False]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("at", [0, 17, 59])
def test_one_statement_more_touches_itself_and_its_reader(seed, at):
    steps = chain(seed)
    longer = [*steps[:at], ("sin", 1), *steps[at:]]
    assert 1 <= len(changed_lines(numbered(steps), numbered(longer))) <= 3


@pytest.mark.parametrize("seed", range(5))
def test_values_that_are_all_saved_for_the_backward_pass_keep_their_names(seed):
    steps = chain(seed)
    before, after = numbered(steps, range(60)), numbered([("abs", 1), *steps], range(1, 61))
    assert len(changed_lines(before, after)) <= 20


def layers(activation):
    return [
        step
        for n in range(8)
        for step in [
            ("mm", 1, f"w{n}"),
            (activation(n), 1),
            ("mul.Tensor", 1, 2),
            ("add.Tensor", 1, 4),
        ]
    ]


def test_a_change_in_one_layer_stays_there():
    inputs = ["x", *(f"w{n}" for n in range(8))]
    before, after = (
        numbered(layers(activation), range(32), inputs)
        for activation in (lambda n: "silu", lambda n: "gelu" if n == 2 else "silu")
    )
    assert len(changed_lines(before, after)) == 6  # The activation, its reader and the result.


def test_an_unnamed_input_more_renames_no_other():
    def backward(types):
        inputs = ", ".join(f"arg{n}: f32[{size}][1]" for n, size in enumerate(types))
        body = "".join(f"    lib.use{size}(arg{n})\n" for n, size in enumerate(types))
        return f"def f({inputs}):\n{body}    return ()"

    assert len(changed_lines(backward(range(1, 30)), backward(range(30)))) == 2


def test_an_unnamed_input_more_is_the_only_edit_among_inputs_of_one_type():
    def backward(ops):
        inputs = [f"arg{n}" for n in range(len(ops))]
        return restyled(numbered(list(zip(ops, inputs, strict=True)), inputs=inputs))

    before, after = backward(["sin", "cos", "neg"]), backward(["abs", "sin", "cos", "neg"])
    (change,) = changes_between({"aot": before}, {"aot": after})
    assert [edit.text for edit in change.edits] == ["`aten.abs` and an input are new"]


def test_a_data_dependent_size_more_renumbers_no_other():
    def program(ops):
        lines = [f"    t{n}: f32[u{n}][1] = aten.{op}(x)" for n, op in enumerate(ops)]
        uses = [f"    _: f32[2*u{n}][1] = aten.repeat(t{n}, [2])" for n in range(len(ops))]
        pairs = [line for pair in zip(lines, uses, strict=True) for line in pair]
        return "\n".join([f"def f(x: {TYPE}):", *pairs, "    return ()"])

    assert len(changed_lines(program(["a", "b"]), program(["c", "a", "b"]))) == 2


@pytest.mark.parametrize("seed", range(30))
def test_every_statement_still_reads_the_same_values(seed):
    draw = random.Random(seed)
    ops = ["add.Tensor", "mul.Tensor", "x", "aten", "s0", "lambda_"]
    steps = [(draw.choice(ops), draw.randint(1, 9), draw.randint(1, 40)) for _ in range(80)]
    text = numbered(
        steps, draw.sample(range(80), 25), draw.choice([("x", "add"), ("arg0", "arg1")])
    )
    assert flow(restyled(text)) == flow(text)


def test_strings_keywords_and_attributes_are_not_renamed():
    text = restyled(numbered([("sin", "x"), ("op", 1, "'t0, (t0'", "t0=self.t0")]))
    assert "= aten.op(sin, 't0, (t0', t0=self.t0)" in text


def long_call(changed=None):
    inputs = [f"weight_of_layer_{n}" for n in range(30)]
    keywords = [f"option_{n}={'2' if n == changed else '1'}" for n in range(12)]
    return numbered([("cat", f"[{', '.join(inputs)}]", "'a, (b'", *keywords)], inputs=inputs)


def test_long_signatures_and_calls_wrap_and_read_as_before():
    text = restyled(long_call())
    assert max(map(len, text.split("\n"))) <= WIDTH < len(long_call().split("\n")[0])
    assert flow(text) == flow(long_call())


def test_a_diff_shows_only_the_changed_line_of_a_wrapped_call():
    before, after = restyled(long_call()), restyled(long_call(changed=5))
    (change,) = changes_between({"aot": before}, {"aot": after})
    assert [edit.text for edit in change.edits] == ["argument option_5= of `aten.cat`: 1 became 2"]
    shown = [line.split() for line in unified(side_by_side(before, after)) if line[0] in "+-"]
    assert shown == [["-", "option_5=1,"], ["+", "option_5=2,"]]

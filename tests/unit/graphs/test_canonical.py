"""From log text to canonical text."""

import textwrap

import pytest

from harness.graphs.canonical import GraphSignature, numbered
from harness.graphs.parse import UnreadableGraphError, parse_graph


def log(parameters, body):
    return (
        "TRACED GRAPH\n ===== AFTER POST GRAD =====\n /a/path.py class <lambda>(torch.nn.Module):"
        f"\n    def forward(self, {parameters}):\n"
        + textwrap.indent(textwrap.dedent(body).strip(), " " * 8)
    )


def printed(parameters, body, dynamo=None, order=()):
    source = parse_graph(log(dynamo, "return ()")) if dynamo else None
    return numbered(
        parse_graph(log(parameters, body)), GraphSignature("f", "cpu", order, source)
    ).text


PARAMETERS = 'arg0_1: "Sym(s77)", arg1_1: "f32[s77][1]cpu", arg2_1: "f32[2, s77][s77, 1]cpu"'
DYNAMO = 's77: "Sym(s77)", L_y_: "f32[s77][1]cpu", L_x_: "f32[2, s77][s77, 1]cpu"'
BODY = """
    # File: /home/someone/case.py:9 in f, code: op(x[1], y)
    view: "f32[s77][1]cpu" = torch.ops.aten.as_strided.default(arg2_1, [arg0_1], [1], 4)
    call = torch.ops.views.op.default(view, arg1_1);  view = call = None
    copy_: "f32[s77][1]cpu" = torch.ops.aten.copy_.default(arg1_1, arg1_1);  copy_ = None
    copy__1: "f32[2, s77][s77, 1]cpu" = torch.ops.aten.copy_.default(arg2_1, arg2_1)
    return ()
"""
CANONICAL = """\
def f(x: f32[2, s0][s0, 1], y: f32[s0][1]):
    t0: f32[s0][1] = aten.as_strided(x, [s0], [1], 4)
    views.op(t0, y)
    aten.copy_(x, x)
    aten.copy_(y, y)
    return ()"""


def example(old="", new=""):
    parts = [part.replace(old, new) for part in (PARAMETERS, BODY, DYNAMO)]
    assert not old or parts != [PARAMETERS, BODY, DYNAMO]
    return printed(*parts, order=["x", "y"])


def test_the_canonical_form():
    assert example() == CANONICAL


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("s77", "s3"),
        ("arg1_1", "primals_2"),
        ("view:", "\x1b[2mview\x1b[0m:"),
        ("call", "sine_pair_default"),
        ("someone", "else"),
        ("views.op", "views__harness7.op"),
    ],
)
def test_what_does_not_change_the_text(old, new):
    assert example(old, new) == CANONICAL


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("as_strided.default", "as_strided_copy.default"),
        ("op.default", "op.out"),
        ('view: "f32', 'view: "f16'),
        ('view: "f32[s77]', 'view: "f32[2*s77]'),
        ("[s77, 1]", "[1, 2]"),
        ("[1], 4", "[1], 5"),
        ("(view, arg1_1)", "(arg1_1, view)"),
        ('view: "f32[s77][1]cpu', 'view: "f32[s77][1]cuda:0'),
        ("return ()", "return (arg1_1,)"),
    ],
)
def test_what_changes_the_text(old, new):
    assert example(old, new) != CANONICAL


@pytest.mark.parametrize("source", ["b", "alias"])
def test_write_backs_that_depend_on_each_other_keep_their_order(source):
    start = 'alias: "f32[2][1]" = torch.ops.aten.alias.default(b)'
    first = f"c1 = torch.ops.aten.copy_.default(a, {source})"
    second = "c2 = torch.ops.aten.copy_.default(b, c)"
    parameters = 'a: "f32[2][1]", b: "f32[2][1]", c: "f32[2][1]"'
    one = printed(parameters, f"{start}\n{first}\n{second}")
    other = printed(parameters, f"{start}\n{second}\n{first}")
    assert one != other


def test_the_order_of_operands_does_not_follow_old_symbol_names():
    def with_symbols(rows, columns):
        low, high = sorted([rows, columns])
        body = (
            f'y: "f32[{low}*{high} + {low} + {high} - 1][1]" = torch.ops.a.b.default(x)\nreturn y'
        )
        return printed(f'x: "f32[{rows}, {columns}][{columns}, 1]"', body)

    assert with_symbols("s1", "s2") == with_symbols("s2", "s1")
    assert "f32[s0 + s0*s1 + s1 - 1]" in with_symbols("s9", "s2")


def test_size_queries_stand_at_their_first_use():
    size = 'n: "Sym(s1)" = torch.ops.aten.sym_size.int(x, 0)'
    write = "w = torch.ops.a.write.default(x)"
    use = "u = torch.ops.a.use.default(n)"
    parameters = 'x: "f32[s1][1]"'
    assert printed(parameters, f"{size}\n{write}\n{use}") == printed(
        parameters, f"{write}\n{size}\n{use}"
    )
    read = 'n: "Sym(u0)" = torch.ops.aten._local_scalar_dense.default(x)'
    assert printed(parameters, f"{read}\n{write}\n{use}") != printed(
        parameters, f"{write}\n{read}\n{use}"
    )


def test_an_unused_result_keeps_its_op_and_type():
    text = printed('x: "f32[2][1]"', 'y: "f16[2][1]" = torch.ops.a.b.default(x);  y = None')
    assert "_: f16[2][1] = a.b(arg0)" in text


def test_devices_counters_and_addresses_are_left_out():
    text = printed(
        "",
        """
        a = torch.ops.aten.empty.memory_format([2], device = device(type='cpu'))
        b = torch.ops.aten.empty.memory_format([2], device = device(type='cuda', index=1))
        c = torch.ops.higher_order.triton(kernel_idx = 41, f = <lib.Thing object at 0x7f12>)
        d = torch.ops.higher_order.triton(kernel_idx = 17, text = 'kernel_idx = 3')
        """,
    )
    assert text.splitlines()[1:5] == [
        "    aten.empty.memory_format([2])",
        "    aten.empty.memory_format([2], device=device(type='cuda', index=1))",
        "    triton(kernel_idx=0, f=lib_Thing)",
        "    triton(kernel_idx=1, text='kernel_idx = 3')",
    ]


def test_an_argument_cannot_be_mistaken_for_a_temporary():
    text = printed(
        'a: "f32[2][1]"',
        "b = torch.ops.a.b.default(a)\nreturn (a, b)",
        dynamo='L_t0_: "f32[2][1]"',
    )
    assert "return (t0_, t0)" in text


def test_merged_inputs_get_no_users_name():
    text = printed('base: "f32[8][1]"', "return base", 'L_a_: "f32[5][1]", L_b_: "f32[5][1]"')
    assert text.startswith("def f(arg0: f32[8][1]):\n    # traced: a\n    # traced: b\n")


def test_nested_graphs_are_kept():
    text = log('x: "f32[2][1]"', "branch = self.true_graph_0\nreturn branch") + (
        '\n    class true_graph_0(torch.nn.Module):\n        def forward(self, y: "f32[2][1]"):'
        "\n            z = torch.ops.aten.sin.default(y)\n            return z"
    )
    assert (
        "    def true_graph_0(arg0: f32[2][1]):\n        t0 = aten.sin(arg0)"
        in numbered(parse_graph(text), GraphSignature("f")).text
    )


@pytest.mark.parametrize("text", ["nothing", log("x", "y = torch.ops.a.b(x"), log("x", "del x")])
def test_what_is_no_graph_is_refused(text):
    with pytest.raises(UnreadableGraphError):
        parse_graph(text)


def test_reading_an_element_is_not_moved_past_a_write():
    read, write = 'n: "Sym(u0)" = x.item()', "w = torch.ops.a.write(x)"
    texts = {
        printed("x", f"{one}\n{other}\nreturn n") for one, other in [(read, write), (write, read)]
    }
    assert len(texts) == 2


def test_an_argument_named_by_a_keyword_and_an_augmented_assignment():
    graph = parse_graph(
        """class G(torch.nn.Module):
    def forward(self, x: "f32[4]"):
        x += 1
        y = torch.ops.ns.shift.default(x, from = 0.5)
        return (y,)"""
    )
    assert [node.function for node in graph.nodes] == ["iadd", "shift"]

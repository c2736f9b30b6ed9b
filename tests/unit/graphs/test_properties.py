"""Seeded properties of the log parser, the canonical form, the diff and the store."""

import dataclasses
from contextlib import suppress

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from harness.goldens.paths import file_stems
from harness.goldens.table import Golden
from harness.goldens.text import format_golden, parse_golden
from harness.graphs.canonical import GraphSignature, canonical
from harness.graphs.diff.edits import changes_between
from harness.graphs.diff.rows import CHANGED, side_by_side
from harness.graphs.parse import UnreadableGraphError, parse_graph
from harness.graphs.saved import saved_graphs
from harness.model.modes import matrix

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
INPUTS = 2


@dataclasses.dataclass(frozen=True)
class Step:
    op: str
    operands: tuple
    constant: str
    dtype: str
    layout: str


CHOICES = {
    "op": ["aten.add.Tensor", "aten.add.Scalar", "aten.view.default", "lib.write.default"],
    "constant": ["0", "1", "1.0", "True", "[1, 2]", "'a; # b'", "torch.int8", "dim = 1"],
    "dtype": ["f32", "bf16", "i64"],
    "layout": ["[4][1]", "[4][2]", "[5][1]", "[{0}][1]", "[{1}][1]", "[{0}*{1} + {1}][1]"],
}


def field(name, position):
    if name == "operands":
        return st.tuples(*[st.integers(0, INPUTS + position - 1)] * 2)
    return st.sampled_from(CHOICES[name])


@st.composite
def programs(draw):
    names = [each.name for each in dataclasses.fields(Step)]
    size = draw(st.integers(1, 8))
    return [Step(*(draw(field(name, at)) for name in names)) for at in range(size)]


def log(steps, names=None, symbols=("s1", "s2")):
    names = names or [f"v{n}" for n in range(INPUTS + len(steps))]
    inputs = ", ".join(f'{names[n]}: "f32[{symbols[n]}][1]cpu"' for n in range(INPUTS))
    lines = [
        f'{name}: "{step.dtype}{step.layout.format(*symbols)}cpu" = torch.ops.{step.op}'
        f"({', '.join(names[at] for at in step.operands)}, {step.constant})"
        for name, step in zip(names[INPUTS:], steps, strict=False)
    ]
    head = f"class <lambda>(torch.nn.Module):\n    def forward(self, {inputs}):"
    return "\n        ".join([head, *lines, f"return ({names[INPUTS + len(steps) - 1]},)"])


def text_of(*arguments):
    return canonical(parse_graph(log(*arguments)), GraphSignature("f"))


NAMES = st.lists(
    st.from_regex(r"(t|arg|add_|s_)[0-9]{1,2}", fullmatch=True),
    min_size=10,
    max_size=10,
    unique=True,
)


@seeded
@given(programs(), NAMES, st.lists(st.integers(0, 99), min_size=2, max_size=2, unique=True))
def test_renaming_changes_nothing(steps, names, numbers):
    assert text_of(steps, names, [f"s{n}" for n in numbers]) == text_of(steps)


@seeded
@given(programs(), st.data())
def test_any_change_of_op_argument_or_type_shows_and_is_named(steps, data):
    at = data.draw(st.integers(0, len(steps) - 1))
    name = data.draw(st.sampled_from([*CHOICES, "operands"]))
    changed = dataclasses.replace(steps[at], **{name: data.draw(field(name, at))})
    assume(changed != steps[at])
    before, after = text_of(steps), text_of([*steps[:at], changed, *steps[at + 1 :]])
    (change,) = changes_between({"aot": before}, {"aot": after})
    assert "spelling" not in change.edits[0].cause
    assert any(row.kind == CHANGED for row in side_by_side(before, after))


@seeded
@given(programs(), programs())
def test_a_diff_shows_both_graphs_whole(old, new):
    texts = text_of(old), text_of(new)
    assume(texts[0] != texts[1])
    rows = side_by_side(*texts, context=99)
    assert tuple("\n".join(row[n] for row in rows if row[n] is not None) for n in (1, 2)) == texts
    assert len(changes_between(*({"aot": text} for text in texts))) == 1


@seeded
@given(st.lists(programs(), min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_ranks_may_alternate_in_any_way(ranks, random):
    waiting = [
        [
            f"[rank{rank}]:V0101 00:00:00.0 {rank} x.py:1] [0/0] [__aot_graphs] {line}"
            for line in ["TRACED GRAPH", " ===== Forward graph 0 =====", *log(steps).split("\n")]
        ]
        for rank, steps in enumerate(ranks)
    ]
    lines = []
    while any(waiting):
        lines.append(random.choice([*filter(None, waiting), ["    other output"]]).pop(0))
    assert {each.rank: each.text for each in saved_graphs(enumerate(lines))} == dict(
        enumerate(map(log, ranks))
    )


@seeded
@given(programs(), st.data())
def test_a_damaged_graph_is_read_or_refused(steps, data):
    text = log(steps)
    start = data.draw(st.integers(0, len(text)))
    damaged = (
        text[:start] + data.draw(st.text(max_size=3)) + text[start + data.draw(st.integers(0, 9)) :]
    )
    with suppress(UnreadableGraphError):
        assert canonical(parse_graph(damaged), GraphSignature("f")).startswith("def f(")


GRAPHS = st.fixed_dictionaries(
    {"aot": st.sampled_from(["def a():", "def b():"])},
    optional={"aot_backward": st.sampled_from(["def a():", "def c():"])},
)
UPDATES = st.dictionaries(st.sampled_from(matrix()), GRAPHS, min_size=1)
PLACES = st.tuples(st.sampled_from([(2, 8), (2, 11), (2, 16)]), st.sampled_from(["cpu", "cuda"]))


def updated(text, cells, version, device):
    golden = parse_golden(text) if text else Golden()
    for mode, graphs in cells:
        golden.record(mode, version, graphs, device)
    return text if golden.is_empty else format_golden(golden)


@seeded
@given(st.lists(st.tuples(UPDATES, PLACES), max_size=3), UPDATES, PLACES, st.data())
def test_any_split_or_order_of_an_update_gives_the_same_bytes(history, update, place, data):
    start = ""
    for earlier, where in history:
        start = updated(start, earlier.items(), *where)
    whole, text = updated(start, update.items(), *place), start
    cells = data.draw(st.permutations(list(update.items())))
    while cells:
        size = data.draw(st.integers(1, len(cells)))
        text, cells = updated(text, cells[:size], *place), cells[size:]
    assert text == whole
    assert all(parse_golden(whole).graphs(mode, *place) == each for mode, each in update.items())


@seeded
@given(st.lists(st.text("aAb./\\ ~é模", min_size=1, max_size=4), unique=True))
def test_names_never_collide_or_leave_their_folder(names):
    stems = file_stems(names)
    assert len({stem.casefold() for stem in stems}) == len(names)
    assert not any(stem.startswith(".") or set(stem) & set("/\\") for stem in stems)

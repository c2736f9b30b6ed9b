"""The edits between two graphs, and their groups."""

import pytest

from harness.graphs.diff.edits import changes_between
from harness.graphs.diff.rows import side_by_side, unified
from harness.reporting.group_lines import group_lines
from harness.reporting.groups import Member, group_changes, worst_first

F = "f32[4][1]"


def graph(*lines, inputs=f"x: {F}, y: {F}"):
    return "\n    ".join([f"def f({inputs}):", *lines])


def edits(before, after, stage="post_grad"):
    (change,) = changes_between({stage: before}, {stage: after})
    return [edit.text for edit in change.edits]


BASE = graph(
    f"t0: {F} = aten.sin(x)",
    f"t1: {F} = aten.mul.Tensor(t0, 2)",
    f"t2: {F} = aten.sub.Tensor(t1, y)",
    "lib.write(t2)",
    "return (t2,)",
)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("aten.sin", "aten.cos", "`aten.sin` became `aten.cos`"),
        ("t0, 2", "t0, 3", "argument 2 of `aten.mul.Tensor`: 2 became 3"),
        ("t1, y)", "t1, y, alpha=2)", "`aten.sub.Tensor` gains argument alpha= (2)"),
        ("(t1, y)", "(y, t1)", "`aten.sub.Tensor` reads another value"),
        ("write(t2)", "write(t1)", "`lib.write` reads another value"),
        ("(t2,)", "(t1,)", "the result reads another value"),
        ("(t2,)", "(t2, x)", "the graph returns more, fewer or other values"),
        ("    lib.write(t2)\n", "", "`lib.write` is gone"),
        ("f32", "f16", "the dtype of an input: f32 became f16"),
        (f"t0: {F}", "t0: f32[4][2]", "the strides of `aten.sin`: [1] became [2]"),
        ("def f", "def g", "a graph has another name"),
        ("t0", "t7", "only names or spelling differ"),
        ("(t2,)", f"(t2,)\n\n{graph('return (x,)')}", "there is a graph or subgraph more"),
    ],
)
def test_each_kind_of_edit_is_named_once(old, new, expected):
    after = BASE.replace(old, new)
    assert edits(BASE, after) == [expected]
    assert any(line[0] in "+-" for line in unified(side_by_side(BASE, after)))


def test_a_size_that_takes_other_steps_or_has_another_value():
    def grid(*steps):
        return graph(*steps, "lib.launch(x, t1)", inputs="x: f32[s0][1]")

    before = grid("t0: Sym(s0 + 16) = s0 + 16", "t1: Sym(s0 + 15) = t0 - 1")
    assert edits(before, grid("t1: Sym(s0 + 15) = s0 + 15")) == [
        "size arithmetic takes other steps"
    ]
    assert "Sym(s0 + 14)" in str(edits(before, grid("t1: Sym(s0 + 14) = s0 + 14")))


def test_the_elements_of_a_result_go_with_their_op():
    def wrapped(op):
        return graph(f"t0 = auto_functionalized({op}, x=x)", f"t1: {F} = t0[1]", "return (t1,)")

    assert edits(wrapped("lib.a"), wrapped("lib.b")) == ["`lib.a` became `lib.b`"]
    other = wrapped("lib.a").replace("t0[1]", "t0[2]")
    assert edits(wrapped("lib.a"), other) == ["an element of a result: _[1] became _[2]"]


def test_moved_statements():
    lines = ["lib.first(x)", "lib.second(x)"]
    assert edits(graph(*lines), graph(*lines[::-1])) == ["statements are in another order"]


def test_renumbering_after_an_insertion_is_no_change():
    after = graph(
        f"t0: {F} = aten.alias(x)",
        f"t1: {F} = aten.sin(t0)",
        f"t2: {F} = aten.mul.Tensor(t1, 2)",
        f"t3: {F} = aten.sub.Tensor(t2, y)",
        "lib.write(t3)",
        "return (t3,)",
    )
    assert edits(BASE, after) == ["`aten.alias` is new"]
    changed = [line for line in unified(side_by_side(BASE, after)) if line[0] in "+-"]
    assert changed == [f"+    t0: {F} = aten.alias(x)"]
    assert "`aten.sin` reads another value" in edits(BASE, after.replace("alias(x)", "alias(y)"))


def halves(size, sliced, *more):
    half = f"f32[{size}][1]"
    split = [f"t9 = aten.split.Tensor(x, {size})", f"t0: {half} = t9[0]", f"t1: {half} = t9[1]"]
    slices = [
        f"t{n}: {half} = aten.slice.Tensor(x, 0, {n * size}, {(n + 1) * size})" for n in (0, 1)
    ]
    body = [*(slices if sliced else split), f"lib.op{size}(t0, t1)", *more, "return ()"]
    return graph(*body, inputs=f"x: f32[{2 * size}][1], cache: bf16[64, 128][128, 1]")


COPIED = ["t2: bf16[64, 128][128, 1] = aten.clone(cache)", "lib.put(t2)", "aten.copy_(cache, t2)"]


def member(name, before, after):
    return Member(name, "a-mode", changes_between({"post_grad": before}, {"post_grad": after})[0])


def test_a_lost_fusion_and_a_new_copy_come_before_300_harmless_changes():
    members = [member(f"case{n}", halves(n, False), halves(n, True)) for n in range(1, 301)]
    unfused = halves(5, True, "lib.add(x)", "lib.relu(x)")
    members.insert(100, member("fusion", halves(5, False, "lib.add_relu(x)"), unfused))
    members.insert(200, member("kv", halves(5, False, "lib.put(cache)"), halves(5, True, *COPIED)))
    groups = worst_first(group_changes(members))
    assert [(group.title, len(group.members)) for group in groups] == [
        ("new copy: `aten.clone` of 16,384 bytes", 1),
        ("lost fusion: `lib.add_relu`", 1),
        ("`aten.split.Tensor` became `aten.slice.Tensor` x2", 300),
    ]
    assert sorted(each.case for group in groups for each in group.members) == sorted(
        each.case for each in members
    )
    assert groups[2].title in groups[0].also
    lines = [line for line, _ in group_lines(groups, 80)]
    assert len(lines) <= 22 and any("aten.clone(cache)" in line for line in lines)


def test_what_counts_as_a_copy():
    direct, symbolic = halves(2, True, "lib.put(cache)"), "bf16[s0, 128][128, 1]"
    assert edits(direct, halves(2, True, "lib.put(cache)", "aten.copy_(cache, cache)")) == [
        "`aten.copy_` is new"
    ]
    pair = (
        each.replace("bf16[64, 128][128, 1]", symbolic)
        for each in (direct, halves(2, True, *COPIED))
    )
    assert "new copy: `aten.clone` of 256*s0 bytes" in edits(*pair)
    assert not any("new copy" in text for text in edits(halves(2, True, *COPIED), direct))
    small = halves(2, True, "t2: bf16[128][1] = aten.clone(cache)", *COPIED[1:])
    assert "new copy: `aten.clone` of 16,384 bytes" in edits(small, halves(2, True, *COPIED))


def test_what_counts_as_a_lost_fusion():
    ours, theirs = (graph(f"t0: {F} = {op}(x)", "return (t0,)") for op in ("lib.fast", "aten.sin"))
    assert edits(ours, theirs) == ["`lib.fast` became `aten.sin`"]
    (change,) = changes_between(
        {"aot": theirs, "post_grad": ours}, {"aot": theirs, "post_grad": theirs}
    )
    assert change.edits[0].text == "lost fusion: `lib.fast`"
    pruned = graph("return (x,)")
    (change,) = changes_between(
        {"before_pass": theirs, "after_pass": pruned}, {"before_pass": theirs, "after_pass": theirs}
    )
    assert change.edits[0].text == "lost fusion: your pass no longer changes the graph"


def costs(before, after):
    return [text for text in edits(before, after) if text.startswith(("new copy", "lost"))]


def test_copies_that_grow_add_up_or_hide_in_a_subgraph():
    clones = [f"t{n}: {F} = aten.clone(x)" for n in range(3)]
    assert costs(graph(), graph(*clones)) == ["new copy: `aten.clone` of 48 bytes"]
    one = graph(clones[0])
    assert costs(one, one.replace("f32", "f64")) == ["new copy: `aten.clone` of 32 bytes"]
    assert costs(graph(), f"{graph()}\n{one}") == ["new copy: `aten.clone` of 16 bytes"]
    real = graph(f"t0: {F} = aten.sin(x)", "aten.copy_(x, t0)")
    assert costs(graph("aten.copy_(x, x)"), real) == ["new copy: `aten.copy_` of 16 bytes"]
    put = graph(f"t0: {F} = aten.index_put_(x, y)", "return (t0,)")
    assert costs(put, put.replace("put_", "put")) == ["new copy: `aten.index_put` of 16 bytes"]
    shapes = ("f32[s0, 8][8, 1]", "f32[8*s0][1]")
    assert not costs(*(graph(f"t0: {shape} = aten.clone(x)") for shape in shapes))


def test_a_fusion_is_judged_apart_from_other_edits():
    def chains(first, second):
        lines = []
        for start, ops in (("x", first), ("y", second)):
            for op in ops.split():
                lines.append(f"t{len(lines)}: {F} = {op}({start})")
                start = f"t{len(lines) - 1}"
            lines.append(f"lib.keep({start})")
        return graph(*lines)

    split = chains("aten.addmm", "aten.neg"), chains("aten.mm aten.add", "")
    assert costs(*split) == ["lost fusion: `aten.addmm`"]
    assert not costs(chains("lib.a", "aten.silu"), chains("lib.b", "aten.sigmoid aten.mul"))
    for kernel in ("triton_kernel_wrapper_mutation", "flex_attention"):
        assert costs(chains(kernel, ""), chains("aten.bmm aten.exp", ""))


def test_one_graph_with_other_numbers_does_not_hide_in_a_group():
    members = [member(f"case{n}", BASE, BASE.replace("t0, 2", "t0, 2.0")) for n in range(30)]
    members.append(member("odd", BASE, BASE.replace("t0, 2", "t0, 4")))
    assert [group.cases for group in group_changes(members)][1:] == [["odd"]]


def test_text_that_is_no_graph_is_still_a_change():
    assert edits("def f(:\n  ][", BASE)
    assert edits("", BASE) == ["the post_grad graph is new"]

"""The golden format and its table, without pytest or torch in the way."""

import ast
import dataclasses
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.goldens.inline import InlineError, find_ordinal, replace_literal
from harness.goldens.migration import migrate
from harness.goldens.paths import file_stems
from harness.goldens.store import GoldenError, Slot
from harness.goldens.table import Golden
from harness.goldens.text import format_golden, parse_golden
from harness.model.modes import Mode, matrix
from harness.runners import RUNNERS

# Written by a release, and never to be rewritten: every later release must read it.
RELEASED = Path(__file__).parents[2] / "released" / "b989ef3"
FORMAT_1 = (RELEASED / "format-1.golden").read_text(encoding="utf-8")
MODE = Mode.parse("inductor-static-v1-default")


def read(tmp_path, data):
    (tmp_path / "case.golden").write_bytes(data if isinstance(data, bytes) else data.encode())
    return Slot(str(tmp_path / "case.golden")).read()


def test_format_1_opens_whole():
    golden = parse_golden(FORMAT_1)
    assert format_golden(golden) == FORMAT_1
    assert all(golden.graphs(mode, (2, 13)) for mode in matrix())
    for version, copies_by_strides in [((2, 8), True), ((2, 14), True), ((3, 0), False)]:
        assert ("as_strided" in golden.graphs(MODE, version)["post_grad"]) == copies_by_strides


@pytest.mark.parametrize(
    "saved",
    [
        FORMAT_1.replace("\n", "\r\n").encode(),
        FORMAT_1.replace("\n", "\r").encode(),
        FORMAT_1.encode("utf-8-sig"),
        FORMAT_1.encode("utf-16"),
        FORMAT_1.replace("\n", " \t\n").encode(),
        FORMAT_1.rstrip().encode(),
        f"\n{FORMAT_1}\n\n".encode(),
    ],
    ids=["crlf", "cr", "bom", "utf-16", "trailing spaces", "no final newline", "blank lines"],
)
def test_a_file_as_editors_save_it_reads_as_the_clean_one(tmp_path, saved):
    assert read(tmp_path, saved) == parse_golden(FORMAT_1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("== aot", "<<<<<<< HEAD\n== aot", "merge-conflict marker on line 4"),
        ("format 1", "format 3", "format 3, newer .* Upgrade"),
        ("# torch-op", "# other", "first line"),
        ("recorded with", "made by", "line 2"),
        ("== end", "== end\nmore", "text after"),
        ("== aot: static-v1", "== aot static-v1", "line 4 is not a section heading"),
        ("== aot: static-v1", "== aot: static-dynamic", "names no mode"),
        ("== aot: static-v1", "== aot: static", "a second aot graph"),
        ("== aot: static-v1", "== aot: other\n== aot: static-v1", "is empty"),
    ],
)
def test_damage_is_named_with_the_file(tmp_path, old, new, cause):
    assert old in FORMAT_1
    with pytest.raises(GoldenError, match=rf"case\.golden: .*{cause}"):
        read(tmp_path, FORMAT_1.replace(old, new, 1))


def test_format_2_has_room_for_ranks():
    golden = parse_golden(FORMAT_1)
    assert migrate(golden) and not migrate(golden)
    for place in ("rank1", "cuda-rank10"):
        golden.record(MODE, (2, 13), graph(place), place)
    text = format_golden(golden)
    assert f"== aot on rank1: {MODE}" in text and parse_golden(text) == golden
    assert golden.graphs(MODE, (2, 13), "rank1") == graph("rank1") != golden.graphs(MODE, (2, 13))


def test_a_file_cut_anywhere_is_cut_short(tmp_path):
    whole = FORMAT_1.rstrip()
    for length in [*range(80), *range(80, len(whole), 37), len(whole) - 1]:
        with pytest.raises(GoldenError, match="cut short"):
            read(tmp_path, whole[:length])


def test_bytes_that_are_not_text(tmp_path):
    with pytest.raises(GoldenError, match=r"case\.golden: 'utf-8' codec"):
        read(tmp_path, b"\x80\x81")


def graph(text):
    return {"aot": f"def f():\n    {text}"}


def test_modes_that_share_a_graph_share_a_section():
    golden = Golden()
    for mode in matrix():
        golden.record(mode, (2, 13), graph(mode.functionalization))
    headings = [line for line in format_golden(golden).splitlines() if line.startswith("==")]
    assert headings == ["== aot: v1", "== aot: v2", "== end"]


def test_a_version_gets_a_section_only_where_it_differs():
    golden = Golden()
    golden.record(MODE, (2, 13), graph("a"))
    before = format_golden(golden)
    assert not golden.record(MODE, (2, 16), graph("a")) and format_golden(golden) == before
    golden.record(MODE, (2, 8), graph("b"))
    assert "(torch>=2.13)" in format_golden(golden)
    golden.record(MODE, (2, 8), graph("a"))
    assert "torch>=" not in format_golden(golden)


GRAPHS = [graph("a"), graph("b"), {**graph("a"), "post_grad": "def f():\n    c\n\ndef f():\n    d"}]
UPDATES = st.tuples(
    st.sampled_from([*matrix()[6:10], *matrix(["custom"])[:2]]),
    st.sampled_from([(2, 8), (2, 11), (2, 13), (2, 16)]),
    st.sampled_from(GRAPHS),
)


@settings(derandomize=True, deadline=None)
@given(st.lists(UPDATES, min_size=1, max_size=12))
def test_an_update_changes_no_other_mode_or_recorded_version(updates):
    golden = Golden()
    recorded = {}
    for mode, version, graphs in updates:
        if golden.record(mode, version, graphs):
            recorded[mode, version] = graphs
        assert parse_golden(format_golden(golden)) == golden
        assert {key: golden.graphs(*key) for key in recorded} == recorded
    assert {mode for _, mode in golden.histories} == {mode for mode, _ in recorded}


def test_file_names_are_safe_and_distinct():
    names = ["plain", "Same", "same", "a/b", "a_b", "..", "nul", "смысл", "объём", "x" * 300]
    stems = file_stems(names)
    assert stems[0] == "plain" and len({stem.casefold() for stem in stems}) == len(names)
    assert all(stem.isascii() and "/" not in stem and stem[0] != "." for stem in stems)
    assert max(map(len, stems)) < 200 and "nul" not in stems


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_inline_literal_is_replaced_and_nothing_else(newline, encoding):
    source = f"# é{newline}x = ['ü', Expect('old'), 3]  # kept{newline}".encode(encoding)
    text = 'quotes """ and \\n and é\n'
    changed = replace_literal(source, find_ordinal(source, 2, "old"), "old", text)
    assert changed.startswith(source[: source.index(b"'old'")])
    assert changed.endswith(source[source.index(b"'old'") + 5 :])
    assert changed.count(b"\n") == changed.count(newline.encode())
    assert ast.parse(changed).body[0].value.elts[1].args[0].value == f"\n{text}"


@pytest.mark.parametrize("source", ["Expect(NAME)", "Expect('edited')", "Expect('old'"])
def test_an_inline_literal_that_is_not_there_is_refused(source):
    with pytest.raises(InlineError):
        replace_literal(source.encode(), 0, "old", "new")


def test_all_stays_the_sixteen_modes_whatever_runners_there_are(monkeypatch):
    monkeypatch.setitem(RUNNERS, "more", dataclasses.replace(RUNNERS["inductor"], name="more"))
    header = "# torch-op-harness golden, format 1\n# recorded with torch 2.13\n"
    golden = parse_golden(header + "== aot: all\ndef f():\n== end")
    assert len(golden.histories) == 16 and all(golden.graphs(mode, (2, 13)) for mode in matrix())
    assert not any(golden.graphs(mode, (2, 13)) for mode in RUNNERS["more"].modes)


def test_a_mode_with_fewer_axes_is_read_without_its_runner():
    golden, mode = Golden(), Mode("more", grad="inference")
    golden.record(mode, (2, 13), graph("a"))
    golden = parse_golden(format_golden(golden))
    assert not golden.keep_only([mode]) and golden.graphs(mode, (2, 13)) == graph("a")
    assert not golden.graphs(Mode("more", grad="default"), (2, 13))

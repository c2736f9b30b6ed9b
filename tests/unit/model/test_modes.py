import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.model.modes import Mode, columns_for, cover, describe, matrix, select


def test_words_must_all_hold_and_a_list_is_any():
    assert [str(mode) for mode in select("inference-v2-inductor", matrix())] == [
        "inductor-static-v2-inference",
        "inductor-dynamic-v2-inference",
    ]
    assert len(select(["v1", "inductor"], matrix())) == 12


@pytest.mark.parametrize(
    ("failing", "ran", "expected"),
    [
        ("dynamic-v1", None, "only dynamic, v1"),
        ("inductor-dynamic-v1", "inductor", "only dynamic, v1"),
        (["v2", "inductor-dynamic"], None, "only v2; or inductor, dynamic"),
        ("v1", "v1", "all 8 modes run"),
    ],
)
def test_what_failing_modes_share(failing, ran, expected):
    assert describe(select(failing, matrix()), select(ran, matrix())) == expected


@given(st.sets(st.sampled_from(matrix()), min_size=1))
def test_a_cover_names_exactly_its_modes(modes):
    def expand(words):
        return {mode for mode in matrix() if mode.has(words)}

    assert set().union(*map(expand, cover(modes, expand))) == modes


def test_other_runners_are_selected_only_by_name():
    others = matrix(["more"], ["shapes"])
    assert len(select("static", matrix(), others)) == 8
    assert select("more-static", matrix(), others) == [Mode.parse("more-static")] == others[:1]
    assert columns_for([others[1], matrix()[0]]) == (*matrix(), *others)

"""One compile serves v1 and v2 only where it has shown that it can. And the modes of `quick`."""

import itertools
import json

import pytest
import torch
import torch._inductor.config as inductor_config
from packaging.specifiers import SpecifierSet
from planting import bumped, check, failing_modes, vector

from harness import calls
from harness.diagnose.catalogue import entries
from harness.model.modes import QUICK, Mode, matrix, select
from harness.runners import RUNNERS

PAIR = "aot_eager-static-default"


def served(report):
    return [mode for mode, notes in report.notes.items() if any("served here" in x for x in notes)]


def in_place(x):
    return x[1:].add_(1).sin()


def test_a_compile_that_met_no_such_op_serves_both_with_the_same_graphs():
    shared, apart = (check(in_place, vector, modes="static", sharing=x) for x in (True, False))
    assert shared.ok and shared.graphs == apart.graphs and list(shared.graphs) == shared.modes
    assert served(shared) == [mode for mode in shared.modes if "v1" in mode] and not served(apart)


def test_a_mutating_op_is_compiled_for_each():
    report = check(bumped, vector, modes=PAIR)
    assert not served(report) and len({str(each) for each in report.graphs.values()}) == 2


@pytest.mark.parametrize(
    "is_v2",
    [
        lambda: inductor_config.enable_auto_functionalized_v2,
        lambda: inductor_config.get_config_copy()["enable_auto_functionalized_v2"],
    ],
    ids=["by name", "from a copy"],
)
def test_a_backend_that_is_wrong_only_under_v1_is_caught(is_v2):
    def wrong(graph, examples):
        return graph if is_v2() else lambda x: [each + 1 for each in graph(x)]

    report = check(in_place, vector, backend=wrong, modes="static-default")
    assert failing_modes(report) == {"wrong-static-v1-default"}


def test_nothing_is_served_where_torchs_own_read_cannot_be_seen(monkeypatch):
    from harness._torch.compiler import readers

    # As if torch read it through a helper that lies beside the settings' class.
    monkeypatch.setattr(readers, "_OF_SETTINGS", torch._subclasses.functional_tensor.__file__)
    monkeypatch.setattr(
        "harness.checks.sharing.can_see_readers", readers.can_see_readers.__wrapped__
    )
    assert not served(check(in_place, vector, modes=PAIR))
    report = check(bumped, vector, modes=PAIR)
    assert not served(report) and len({str(each) for each in report.graphs.values()}) == 2


def test_an_expectation_of_v1_alone_is_judged():
    report = check(in_place, vector, modes=PAIR, expect=calls(torch.sin, 2, modes="aot_eager-v1"))
    assert failing_modes(report) == {"aot_eager-static-v1-default"}


def test_the_cells_of_a_case_share_eagers_run():
    def runs(**options):
        made = itertools.count()
        check(bumped, lambda: (next(made), vector())[1], modes=PAIR, **options)
        return next(made)

    assert runs() == runs(sharing=False) - 2


def test_a_run_says_which_cells_were_served_and_records_the_same_goldens(either):
    source = """
        for name in "abcd":
            case(inputs=vector, name=name, modes="aot_eager-static")(lambda x: x.sin())
    """
    either.write("cases/plain.py", source)
    result = either.run("--update-goldens", "--harness-report=r.json")
    result.stdout.fnmatch_lines(["16 cells ran on cpu. In 8, v1 reused the compile of v2*"])
    cells = json.loads((either.root / "r.json").read_text())["cells"]
    assert {x["served_by"] for x in cells if x["mode"] == "aot_eager-static-v1-default"} == {
        "aot_eager-static-v2-default"
    }
    result = either.run("--harness-no-sharing")
    result.assert_outcomes(passed=16)
    result.stdout.no_fnmatch_line("*reused the compile*")


def test_a_quick_run_says_what_it_left_out_and_its_update_keeps_the_rest(either):
    source = """
        @case(inputs=vector, modes="aot_eager-static-v2")
        def both(x):
            return x + 1

        none = case(inputs=vector, modes=ONE)(lambda x: x * 2)
    """
    either.write("cases/plain.py", source)
    either.run("--update-goldens").assert_outcomes(passed=3)
    either.edit("cases/plain.py", "x + 1", "x + 2")
    result = either.run("--harness-modes=quick", "--update-goldens")
    result.stdout.fnmatch_lines(["`quick` left out 2 cells in 1 mode, and 1 case altogether.*"])
    either.run().assert_outcomes(passed=2, failed=1)


def test_quick_has_torchs_default_mode_and_shows_every_bug_that_the_16_show():
    everything = [mode for runner in RUNNERS.values() for mode in runner.modes]
    quick = set(select("quick", matrix()))
    assert quick == set(map(Mode.parse, QUICK)) and len(quick) == 4
    assert Mode.parse("inductor-static-v2-default") in quick
    for entry, version in itertools.product(entries(), ["2.8", "2.11", "2.13", "2.16"]):
        present = (x for x in entry.occurrences if version in SpecifierSet(x.versions))
        modes = {mode for each in present for mode in select(each.modes, matrix(), everything)}
        assert modes & quick or not modes & set(matrix()), f"{entry.name} on {version}"

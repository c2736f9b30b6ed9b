"""`calls`, `no_copies` and `known_bug`."""

import pytest
import torch
from planting import (
    ONE,
    bump,
    bumped,
    check,
    check_planted,
    copy_into,
    failing_modes,
    loses_writes,
    only_failure,
    vector,
)

from harness import calls, known_bug, no_copies, op

INDUCTOR = f"inductor-{ONE}"


@torch.library.custom_op("intent::negate", mutates_args=["x"])
def negate(x: torch.Tensor) -> None:
    x.neg_()


@op("(Tensor(a!)[] tensors) -> ()")
def bump_all(tensors):
    for tensor in tensors:
        tensor.add_(1)


def twice(x):
    negate(x)
    negate(x)


@pytest.mark.parametrize(
    "named",
    [negate, torch.ops.intent.negate, torch.ops.intent.negate.default, "intent::negate"],
    ids=["custom_op", "packet", "overload", "name"],
)
def test_calls_counts_an_op_however_it_is_named(named):
    assert check(twice, vector, modes=INDUCTOR, expect=[calls(named, 2)]).ok
    report = check(twice, vector, modes=INDUCTOR, expect=[calls(named, 1)])
    assert "calls(intent::negate, 1): the post_grad graph calls it 2 times" in str(report)


def test_calls_does_not_count_an_op_whose_name_starts_alike():
    report = check(lambda x: bump_all([x]), vector, modes=INDUCTOR, expect=calls("aten::copy", 0))
    assert report.ok and "aten.copy_(" in report.graphs[INDUCTOR]["post_grad"]


def test_a_misspelt_op_does_not_pass_as_zero():
    report = check(twice, vector, modes=INDUCTOR, expect=calls("intent::negat", 0))
    assert "no such op" in only_failure(report, "expectation")


def test_calls_sees_a_pass_remove_the_op():
    def drop_one_pair(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.neg.default):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)

    options = {"modes": INDUCTOR, "expect": calls("aten::neg", 2)}
    function = lambda x: (-x).square() + (-x.flip(0)).square()  # noqa: E731
    assert check(function, vector, **options).ok
    config = {"post_grad_custom_post_pass": drop_one_pair}
    report = check(function, vector, inductor_config=config, **options)
    assert "0 times" in only_failure(report, "expectation")


@pytest.mark.parametrize(
    ("modes", "failing"),
    [
        (None, {"inductor-static-v1-default", "inductor-static-v2-default"}),
        ("v1", {"inductor-static-v1-default"}),
        ("aot_eager-v2", {"aot_eager-static-v2-default"}),
        (["aot_eager-v1", "v2"], {"aot_eager-static-v1-default", "inductor-static-v2-default"}),
    ],
)
def test_where_an_expectation_holds(modes, failing):
    report = check(bumped, vector, modes="static-default", expect=calls(bump, 5, modes=modes))
    assert failing_modes(report) == failing


def test_with_a_backend_expectations_hold_in_all_its_modes():
    assert len(failing_modes(check(bumped, vector, backend="eager", expect=calls(bump, 5)))) == 8
    assert check(bumped, vector, backend="aot_eager", modes=ONE, expect=calls(bump, 1)).ok


def test_no_copies_ignores_the_leftover_copy_onto_itself():
    report = check(bumped, vector, modes="inductor-v2", expect=no_copies())
    assert report.ok and "aten.copy_(x, x)" in report.graphs[INDUCTOR]["post_grad"]


def test_no_copies_sees_a_row_copied_under_v1():
    report = check(
        lambda cache: bump(cache[1]),
        lambda: torch.ones(3, 4),
        modes="inductor-static",
        expect=no_copies(),
    )
    assert failing_modes(report) == {mode for mode in report.modes if "v1" in mode}
    assert "planting.bump: `x` is a copy (16 bytes); in eager it lies in `cache`" in str(report)


def test_no_copies_sees_a_copy_that_no_graph_shows():
    def stages_through_a_copy(graph, examples):
        def run(*args):
            staged = [arg.clone() if len(arg) == 3 else arg for arg in args]
            outputs = graph(*staged)
            torch._foreach_copy_(args, staged)
            return outputs

        return run

    report = check(
        lambda a, b: bump_all([a, b]),
        lambda: (torch.ones(2), torch.ones(3)),
        backend=stages_through_a_copy,
        modes=ONE,
        expect=no_copies(),
    )
    message = only_failure(report, "expectation")
    assert "`tensors[1]` is a copy" in message and "tensors[0]" not in message


def test_no_copies_sees_a_copied_slice_of_a_temporary():
    def function(x):
        temporary = x @ x
        bump(temporary[1])
        return temporary

    report = check(
        function, lambda: torch.randn(3, 3), modes="inductor-static-default", expect=no_copies()
    )
    assert failing_modes(report) == {"inductor-static-v1-default"}
    assert "a clone that is written back" in only_failure(report, "expectation")


def test_no_copies_allows_the_cases_own_clone_and_buffers():
    def function(x):
        own, buffer = x.clone(), torch.empty_like(x)
        bump(own)
        copy_into(buffer, x)
        return own, buffer

    assert check(function, vector, modes="inductor-static-default", expect=no_copies()).ok


def test_no_copies_follows_an_op_that_a_backend_replaces():
    def replacing(staged):
        def backend(graph, examples):
            for node in graph.graph.find_nodes(op="call_function", target=bump):
                with graph.graph.inserting_before(node):
                    (x,) = node.args
                    copy = graph.graph.call_function(torch.abs, (x,)) if staged else x
                    graph.graph.call_function(bump_all, ([copy],))
                    graph.graph.call_method("copy_", (x, copy))
                graph.graph.erase_node(node)
            graph.recompile()
            return torch._dynamo.lookup_backend("inductor")(graph, examples)

        return backend

    assert check(bumped, vector, backend=replacing(False), modes=ONE, expect=no_copies()).ok
    report = check(bumped, vector, backend=replacing(True), modes=ONE, expect=no_copies())
    assert "is a copy" in only_failure(report, "expectation")


def test_no_copies_without_a_custom_op_is_not_a_pass():
    report = check(lambda x: x * 2, vector, backend="eager", modes=ONE, expect=no_copies())
    assert "nothing to check" in only_failure(report, "expectation")


def check_lost_write(bug, modes=ONE):
    return check(bumped, vector, backend=loses_writes, modes=modes, known_bug=bug)


def test_a_known_bug_passes_and_is_listed():
    report = check_lost_write(known_bug("why", kinds="mutation"))
    assert report.ok and [failure.kind for failure in report.known] == ["mutation"]


def test_a_known_bug_covers_only_its_modes():
    report = check_lost_write(known_bug("why", kinds="mutation", modes="v1"), "static-default")
    assert failing_modes(report) == {f"loses_writes-{ONE}"}


@pytest.mark.parametrize(("versions", "applies"), [(">=2.8", True), ("<2.8", False)])
def test_a_known_bug_covers_only_its_versions(versions, applies):
    assert check_lost_write(known_bug("why", kinds="mutation", torch=versions)).ok == applies


def test_a_known_bug_that_is_fixed_fails():
    bug = known_bug("https://example.org/1", kinds="mutation")
    report = check(bumped, vector, backend="eager", modes=ONE, known_bug=bug)
    message = only_failure(report, "expectation")
    assert "may be fixed" in message and "https://example.org/1" in message


def test_a_known_bug_does_not_cover_another_kind():
    report = check_lost_write(known_bug("why", kinds=["output", "crash"]))
    assert [failure.kind for failure in report.failures] == ["mutation", "expectation"]


def test_a_second_kind_beside_a_known_bug_fails():
    report = check_planted(
        lambda x: (bump(x), x * 2),
        lambda args, outs: (args[0].neg_(), outs[0].neg_()),
        known_bug=known_bug("why", kinds="mutation"),
    )
    assert only_failure(report, "output")


def test_a_known_crash_does_not_cover_a_broken_case():
    bug = known_bug("why", kinds="crash")
    report = check(lambda x: x.view(3), vector, modes=ONE, known_bug=bug)
    assert failing_modes(report) == {"eager"}


def test_match_keeps_a_mark_from_covering_a_second_expectation():
    bug = known_bug("aot_eager copies", kinds="expectation", match="no_copies")
    options = {"backend": "aot_eager", "modes": ONE, "known_bug": bug}
    assert check(bumped, vector, expect=[no_copies()], **options).ok
    report = check(bumped, vector, expect=[no_copies(), calls(bump, 7)], **options)
    assert only_failure(report, "expectation").startswith("calls(")


def test_no_mark_covers_a_mode_that_did_not_take_effect():
    report = check(
        bumped,
        vector,
        modes=f"aot_eager-{ONE}",
        inductor_config={"enable_auto_functionalized_v2": False},
        known_bug=known_bug("why", kinds="expectation"),
    )
    assert "did not take effect" in only_failure(report, "expectation")


class TwoSlots(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slots = [torch.zeros(4), torch.zeros(4)]
        self.used = 0

    def forward(self, x):
        copy_into(self.slots[self.used], x)
        self.used += 1


def test_no_copies_makes_no_call_that_eager_did_not():
    assert check(TwoSlots, vector, backend="eager", modes=ONE, expect=no_copies()).ok

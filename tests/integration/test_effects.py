"""Ops that are called for their effect, keep their arguments, or draw random numbers."""

import pytest
import torch
from planting import ONE, bump, check, check_planted, only_failure, vector

from harness import op

AOT = f"aot_eager-{ONE}"
OUTBOX, SAVED, COUNTS = [], {}, {"calls": 0}


@op("(Tensor x, str channel) -> ()")
def send(x, channel):
    OUTBOX.append((channel, x.tolist()))


@op("(Tensor x) -> Tensor", fake=torch.empty_like)
def logged(x):
    OUTBOX.append(x.tolist())
    return x.clone()


@op("(Tensor x) -> Tensor", fake=torch.empty_like)
def counted(x):
    COUNTS["calls"] += 1
    return x * 2


def editing(edit):
    def edits(graph, examples):
        edit(
            graph.graph, [node for node in graph.graph.nodes if "test_effects" in str(node.target)]
        )
        graph.recompile()
        return graph.forward

    return edits


def repeat(graph, calls):
    with graph.inserting_after(calls[0]):
        graph.node_copy(calls[0])


def swap(graph, calls):
    calls[1].append(calls[0])


def merge(graph, calls):
    calls[1].replace_all_uses_with(calls[0])
    graph.erase_node(calls[1])


def two_messages(x):
    send(x, "a")
    send(x, "b")
    return x + 1


@pytest.mark.parametrize("effect", [lambda x: send(x, "a"), logged, counted])
def test_a_dropped_effect_fails_with_the_remedy(effect):
    def function(x):
        effect(x * 2)
        return x + 1

    assert check(function, vector, backend="eager", modes=ONE).ok
    message = only_failure(check(function, vector, modes=AOT), "mutation")
    assert "drops test_effects::" in message and "Declare the write" in message
    assert "register_effect" in message


@pytest.mark.parametrize(("edit", "verb"), [(repeat, "repeats"), (swap, "reorders")])
def test_a_repeated_or_reordered_effect(edit, verb):
    assert check(two_messages, vector, backend="eager", modes=ONE).ok
    report = check(two_messages, vector, backend=editing(edit), modes=ONE)
    assert f"The compiled code {verb}" in only_failure(report, "mutation")


def test_two_calls_that_differ_only_in_their_tensors():
    def function(x):
        first, second = x + 1, x + 2
        send(first, "a")
        send(second, "a")
        return x * 2

    report = check(function, vector, backend=editing(swap), modes=ONE)
    assert "`x in call 1 of test_effects::send` differs" in only_failure(report, "mutation")


@pytest.mark.skipif(not hasattr(torch.library, "EffectType"), reason="no public effects")
def test_the_remedy_works():
    @torch.library.custom_op("test_effects::ordered", mutates_args=())
    def ordered(x: torch.Tensor) -> None:
        OUTBOX.append(x.tolist())

    ordered.register_fake(lambda x: None)
    ordered.register_effect(torch.library.EffectType.ORDERED)
    report = check(lambda x: (ordered(x * 2), ordered(x), x + 1), vector, modes="aot_eager-v2")
    assert report.ok and not report.unchecked, report


def test_a_pure_op_may_be_dropped_or_merged():
    pure = op("pure(Tensor x) -> Tensor", fake=torch.empty_like)(lambda x: x * 2)
    assert check(lambda x: (pure(x), x + 1)[1], vector, modes=AOT).ok
    assert check(lambda x: (bump(x + 1), x + 1)[1], vector, modes=AOT).ok
    for each in (pure, counted):
        assert check(lambda x: each(x) + each(x), vector, backend=editing(merge), modes=ONE).ok  # noqa: B023


def test_an_op_that_logs_may_not_be_merged():
    report = check(lambda x: logged(x) + logged(x), vector, backend=editing(merge), modes=ONE)
    assert "drops test_effects::logged" in only_failure(report, "mutation")


@pytest.mark.parametrize("copies", [False, True])
def test_a_kept_argument_that_is_overwritten(copies):
    passed = []

    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def remember(x):
        SAVED["x"] = x.clone() if copies else x
        return x + 1

    def reusing(graph, examples):
        def run(x):
            passed[:] = [x * 2]
            result = remember(passed[0])
            return (passed.pop().copy_(result),)

        return run

    report = check(lambda x: remember(x * 2), vector, backend=reusing, modes=ONE)
    assert report.ok if copies else "Keep a `.clone()`" in only_failure(report, "mutation")
    assert check(lambda x: remember(x * 2), vector, modes=AOT).ok


def test_a_draw_that_nothing_uses_may_be_dropped():
    noise = op("unused_noise(Tensor x) -> Tensor", fake=torch.empty_like)(
        lambda x: torch.rand_like(x)
    )
    report = check(lambda x: (noise(x), x + 1)[1], vector, modes=AOT)
    assert report.ok and [each.code for each in report.unchecked] == ["state"]
    assert check_planted(lambda x: noise(x), lambda args, outs: None).ok

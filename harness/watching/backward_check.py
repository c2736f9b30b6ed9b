"""Checks the gradients of a checked call, when the program goes backward through it."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from harness._torch import gradient_hooks
from harness._torch.call_context import GradAndAutocastState
from harness._torch.gradient_hooks import GradientHooks, SeenGradients
from harness.checks.layer_by_layer import judge_replay
from harness.checks.policies import WATCHED_GRAPH
from harness.watching.choosing import Choice
from harness.watching.recorded_call import RecordedGraphCall, working
from harness.watching.refusals import HiddenStateError
from harness.watching.twin import gradients_call

_SECOND_PASS = "Only the first backward pass through a call is checked."
_OWN_HOOKS = "Gradients differ, but the program's hooks on saved tensors may have changed them."


class BackwardCheck:
    def __init__(self, call: RecordedGraphCall, choice: Choice, has_own_hooks: bool) -> None:
        self._call, self._graph, self._has_own_hooks = call, call.graph, has_own_hooks
        self._choice = replace(
            choice, args=(), frame=None
        )  # The call's hooks must not hold its arguments.

    def hooks_for(self, given: Mapping[str, Any]) -> GradientHooks | None:
        """Call it before the program's own call."""
        twin = self._call.twin
        traits = twin.arguments.traits
        tracked = [path for path in twin.arguments.grads if traits[path].first_path == path]
        if not tracked or twin.call_state.inference:
            return None
        if not gradient_hooks.can_be_watched():
            self._leave_out("Gradients are not checked under compiled autograd.")
            return None
        return GradientHooks.of({path: given[path] for path in tracked})

    def wait(self, hooks: GradientHooks, values: Mapping[str, object]) -> None:
        results = {path: each for path, each in values.items() if isinstance(each, torch.Tensor)}
        self._call.twin.loans.remember()
        later = functools.partial(self._leave_out, _SECOND_PASS)
        hooks.attach(results, self._check, later, self._graph.state.guarded)
        self._call.budget.hold()

    def _leave_out(self, sentence: str) -> None:
        self._graph.leave_out("gradient", sentence)

    def _give_up(self, code: str, why: str) -> None:
        self._leave_out(f"Gradients were not compared, since {why}.")

    def _check(self, seen: SeenGradients) -> None:
        call, call_state = self._call, replace(GradAndAutocastState.here(), grad=False)
        try:
            with self._graph.checking(), working(self._graph, self._choice, self._give_up):
                call.budget.release()
                if seen.creates_graph:
                    self._leave_out("Gradients of gradients are not checked.")
                for path in seen.left_out:
                    self._leave_out(
                        f"The gradient of `{path}` was not compared: it went to that view's base."
                    )
                if call.twin.loans.have_changed():
                    seen.doubt = "the program has changed or freed a weight since the call"
                if seen.doubt:
                    self._leave_out(f"Gradients were not compared: {seen.doubt}.")
                elif seen.gradients and not self._graph.is_wrong:
                    try:
                        self._judge(seen, call_state)
                    except HiddenStateError as error:
                        call.check_with_state(str(error))
        finally:
            call.recording.close()

    def _judge(self, seen: SeenGradients, call_state: GradAndAutocastState) -> None:
        call, twin = self._call, self._call.twin
        call.recording.wait_for_collectives()
        stretches = call.explore(functools.partial(twin.backward, seen, call_state))
        if not (found := call.lost_collectives(stretches)):
            compiled = gradients_call(seen.gradients, twin.arguments.twins()[1])
            judged = judge_replay(stretches, compiled, WATCHED_GRAPH)
            if (found := judged.findings) and self._has_own_hooks:
                self._leave_out(_OWN_HOOKS)
                return
            self._graph.add_unchecked(judged.unchecked)
        self._graph.count_backward(stretches.replayed.trace.coverage(only_backward=True))
        call.report([replace(each, kind="gradient") for each in found])
        if not found:
            call.check_order(stretches)

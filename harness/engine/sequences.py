"""`Feed`: gives each call its arguments, from a factory or from a generator's next step."""

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness._torch.ops.interception import without_modes
from harness.engine.scenario import MOST_CALLS, Given, Inputs, Scenario, Step, as_given

# Gets a function that makes the generator's backward pass, and returns that function's result.
AroundBackward = Callable[[Callable[[], object]], object]
_BACKWARD = torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad


class Feed:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._waiting = scenario, list(scenario.calls)
        self._sequence: Generator[object, Any, object] | None = None

    @property
    def is_in_sequence(self) -> bool:
        return self._sequence is not None

    @property
    def is_done(self) -> bool:
        return not (self._waiting or self.is_in_sequence)

    def close(self) -> None:
        """Ends a sequence that was cut short, which may hold contexts open."""
        if self._sequence is not None:
            self._sequence.close()

    def advance(self, index: int, result: object, around: AroundBackward) -> Given | None:
        """The arguments of that call, if there is one. A sequence gets the last one's result."""
        if self.is_in_sequence:
            last = self._scenario.steps[index - 1]
            if given := self._resume(index, last.inputs, (last.place or 0) + 1, result, around):
                return given
            # A sequence has later calls of its own. CUDA graphs need the repeats to record.
            is_repeat = self._waiting and self._waiting[0] is last.inputs
            if is_repeat and not self._scenario.cuda_graphs:
                del self._waiting[0]
        if not self._waiting:
            return None
        inputs = self._waiting.pop(0)
        self._scenario.steps.setdefault(index, Step(inputs))
        if inputs.change:
            return inputs.make()
        made = inputs.factory(*inputs.args, **inputs.kwargs)
        if not inspect.isgenerator(made):
            return self._noted(index, inputs, None, made)
        self._sequence = made
        if given := self._resume(index, inputs, 0, None, around):
            return given
        raise ValueError("the generator ended before it had yielded one call's arguments")

    def _resume(
        self, index: int, inputs: Inputs, place: int, result: object, around: AroundBackward
    ) -> Given | None:
        assert self._sequence is not None
        try:
            with _InterceptingBackward(around):
                made = self._sequence.send(result)
        except StopIteration:
            self._sequence = None
            return None
        if index >= MOST_CALLS:
            raise ValueError(f"the generator has not ended after {MOST_CALLS} calls, the limit")
        return self._noted(index, inputs, place, made)

    def _noted(self, index: int, inputs: Inputs, place: int | None, made: object) -> Given:
        is_bare = not isinstance(made, tuple | list | Mapping)
        self._scenario.steps[index] = Step(inputs, is_bare, place)
        return as_given(made)


class _InterceptingBackward(TorchFunctionMode):
    """Runs a generator's backward pass outside the factory's modes, since it may compile."""

    def __init__(self, around: AroundBackward) -> None:
        super().__init__()
        self._around = around

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not any(func is each for each in _BACKWARD):
            return func(*args, **(kwargs or {}))
        with without_modes():
            return self._around(lambda: func(*args, **(kwargs or {})))

"""`Arguments`: all that one call can reach, by path."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from harness._torch.tensors import is_marked_dynamic
from harness.capture.captured import Variable
from harness.capture.restoring import Undo
from harness.capture.state import Made, State
from harness.compare.leaves import address, as_tensor, walk
from harness.runners.runner import InputSummary


@dataclass(frozen=True)
class Arguments:
    """What one call can reach."""

    index: int  # Of the call.
    args: tuple[object, ...]
    kwargs: dict[str, object]
    order: Sequence[str]
    owner: object | None  # What the function calls `self`.
    captured: list[Variable]
    state: State
    made: Sequence[Made]  # By the constructor and the factory, where that was noted.
    undo: Undo  # Of the whole run.

    @property
    def named(self) -> dict[str, object]:
        owner = {} if self.owner is None else {"self": self.owner}
        return {**dict(zip(self.order, self.args, strict=False)), **self.kwargs, **owner}

    def values(self) -> dict[str, object]:
        """The arguments with all that they hold, and the captured tensors."""
        return self.reach()[0]

    def reach(self) -> tuple[dict[str, object], dict[str, object]]:
        """`values`, and the Python values in captured variables."""
        found: dict[str, object] = {}
        plain: dict[str, object] = {}
        for name, root in self.named.items():
            # "output" is how messages and tolerances name the result.
            found.update(walk(root, "output (the argument)" if name == "output" else name))
        taken = Counter([*self.named, "output"])
        variables = {each.key: each for each in (*self.captured, *self.state.variables.values())}
        for variable in variables.values():
            name = variable.name + "'" * taken[variable.name]
            taken[variable.name] += 1
            for path, item in walk(variable.get(), name):
                (plain if as_tensor(item) is None else found)[path] = item
        return found, plain

    def hidden(self, values: Mapping[str, object]) -> dict[str, object]:
        """The tensors and generators that the call reaches, and that are none of `values`."""
        found: dict[str, object] = {}
        seen = set(map(id, values.values()))
        for path, value in self.state.hidden():
            is_state = isinstance(value, torch.Generator) or as_tensor(value) is not None
            if is_state and id(value) not in seen:
                seen.add(id(value))
                found[path + ("'" if path in values or path.startswith("output") else "")] = value
        if self.state.reaches_made:
            named = set(map(address, [*values.values(), *found.values()]))
            made = (item for each in self.made for item in each.alive())
            found.update((name, tensor) for name, tensor in made if address(tensor) not in named)
        return found

    def summary(self) -> InputSummary:
        values = self.values()
        modules = tuple(f"{p}." for p, each in values.items() if isinstance(each, torch.nn.Module))
        # torch keeps a module's tensors, parameters, and sizes 0 and 1, static.
        resizable = [
            path
            for path, tensor in values.items()
            if isinstance(tensor, torch.Tensor)
            and not (isinstance(tensor, torch.nn.Parameter) or tensor.is_nested)
            and not path.startswith(modules)
            and any(size > 1 for size in tensor.shape)
        ]
        is_marked = any(map(is_marked_dynamic, values.values()))
        has_nested = any(isinstance(x, torch.Tensor) and x.is_nested for x in values.values())
        return InputSummary(self.order, is_marked, resizable, has_nested)

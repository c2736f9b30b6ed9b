"""A mode in which Python code holds the program's tensors, and torch works on others."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.overrides import TorchFunctionMode

from harness._torch.ops.interception import without_modes
from harness.model.raising import harness_code

_GRAD = torch._C.TensorBase.grad
_BACKWARD = Tensor.backward, torch.autograd.backward


def alias_of(tensor: Tensor) -> Tensor:
    """Returns a tensor on the same memory, whose hooks and attributes are its own."""
    with (
        harness_code(),
        without_modes(),
        temporarily_clear_interpreter_stack(),
        torch.inference_mode(tensor.is_inference()),
    ):
        alias = tensor.detach()
        return alias.requires_grad_() if tensor.requires_grad else alias


class Substitutes(TorchFunctionMode):
    """`pairs` has tensors with their substitutes. Others that are `known`, by id, get aliases."""

    def __init__(
        self,
        pairs: Iterable[tuple[Tensor, Tensor]],
        known: Container[int],
        refuse_backward: Callable[[], None],
        around: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        super().__init__()
        self._known, self._refuse_backward, self._around = known, refuse_backward, around
        self._substitutes: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}
        self.gradients: dict[int, Tensor | None] = {}  # What is assigned to `grad`, by owner.
        self.is_in_torch = False  # It stays so if one of torch's functions raises.
        for each in pairs:
            self._add(*each)

    def _add(self, original: Tensor, substitute: Tensor) -> None:
        self._substitutes[id(original)], self._originals[id(substitute)] = substitute, original

    def of(self, value: Any) -> Any:
        if id(value) in self._known and id(value) not in self._substitutes:
            self._add(value, alias_of(value))
        return self._substitutes.get(id(value), value)

    @contextmanager
    def above(self, modes: Sequence[TorchFunctionMode]) -> Iterator[None]:
        for each in modes:
            torch._C._push_on_torch_function_stack(each)
        try:
            with torch._C._EnableTorchFunction(), self:  # Dynamo has it off around some graphs.
                yield
        finally:
            for _ in modes:
                torch._C._pop_torch_function_stack()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(each, Tensor) for each in types):
            return NotImplemented  # A container goes first, and its tensors come back here.
        with self._around():
            if getattr(func, "__self__", None) is _GRAD and id(args[0]) in self._known:
                return self._gradient(func.__name__, *args)
            if any(func is each for each in _BACKWARD):
                self._refuse_backward()
            self.is_in_torch = True
            result = func(*_mapped(self.of, args), **_mapped(self.of, kwargs or {}))
            self.is_in_torch = False
            # An op in place returns its operand, which the code may store or compare.
            return _mapped(lambda each: self._originals.get(id(each), each), result)

    def _gradient(self, method: str, owner: Tensor, value: Tensor | None = None) -> Tensor | None:
        if method != "__get__":
            self.gradients[id(owner)] = value
            return None
        if id(owner) in self.gradients:
            return self.gradients[id(owner)]
        if (found := owner.grad) is not None and id(found) not in self._substitutes:
            self._add(found, alias_of(found))
        return found


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, each) for each in value)
    if type(value) is dict:
        return {key: _mapped(change, each) for key, each in value.items()}
    return change(value) if issubclass(type(value), Tensor) else value

"""Sees what a program's own backward pass sends into one call, and what comes out of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from harness._torch.call_context import disable_user_modes
from harness.system.origins import Origin, origin_of_module

_Tensors = dict[str, torch.Tensor]
_Edge = tuple[Any, int]  # A node, and which of its incoming gradients.
_BASE = "the base of "


@dataclass
class SeenGradients:
    cotangents: _Tensors  # By root: what reached it from outside the call.
    gradients: dict[str, torch.Tensor | None]  # By input, of those that the pass asked for.
    doubt: str = ""  # Why they cannot be compared, if they cannot.
    left_out: Sequence[str] = ()  # Inputs whose gradient went straight to their base.
    creates_graph: bool = False


def has_own_saved_tensor_hooks() -> bool:
    """Whether hooks are active that are not torch's, and so may not give back what they get."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return bool(hooks) and origin_of_module(getattr(hooks[0], "__module__", "")) is not Origin.TORCH


def can_be_watched() -> bool:
    """Compiled autograd would trace the hooks."""
    from torch._dynamo import compiled_autograd

    return not (
        torch._dynamo.config.compiled_autograd or compiled_autograd.compiled_autograd_enabled
    )


@dataclass
class GradientHooks:
    """Make it before the call. Hooks only read, so the program's gradients stay as they are."""

    _leaves: dict[int, str] = field(default_factory=dict)
    _edges: dict[_Edge, str] = field(default_factory=dict)
    _views: list[str] = field(default_factory=list)
    _start: int = 0

    @classmethod
    def of(cls, inputs: Mapping[str, torch.Tensor]) -> GradientHooks:
        hooks = cls()
        for path, each in inputs.items():
            if each.grad_fn is None:
                hooks._leaves[id(each)] = path
            else:
                hooks._edges[each.grad_fn, each.output_nr] = path
                if each._is_view():
                    hooks._views.append(path)
        hooks._start = torch._C._autograd._get_sequence_nr()
        return hooks

    def attach(
        self,
        results: Mapping[str, torch.Tensor],
        done: Callable[[SeenGradients], None],
        again: Callable[[], None],
        guarded: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Has `done` called at the end of the first backward pass, and `again` in later ones."""
        made = range(self._start, torch._C._autograd._get_sequence_nr())
        # A later write to a view sends its gradient past it, to its base.
        bases = {_BASE + p: each._base for p, each in results.items() if each._base is not None}
        roots: dict[_Edge, str] = {}
        for path, each in {**results, **bases}.items():
            if each.grad_fn is not None and each.grad_fn._sequence_nr() in made:
                roots.setdefault((each.grad_fn, each.output_nr), path)
        # The hooks must not hold the call's nodes: the collector cannot see that cycle.
        seen = _BackwardPass(
            done, again, guarded, dict.fromkeys([*self._leaves.values(), *self._edges.values()])
        )
        pending, visited = [node for node, _ in roots], set()
        while pending:
            if (node := pending.pop()) in visited:
                continue
            visited.add(node)
            ends: dict[int, tuple[_Tensors, str]] = {}
            for index, edge in enumerate(node.next_functions):
                if path := self._input_at(edge):
                    seen.inputs[path], ends[index] = edge[0], (seen.outgoing, path)
                elif edge[0] is not None and edge[0]._sequence_nr() in made:
                    pending.append(edge[0])
                    ends |= {index: (seen.inner, roots[edge])} if edge in roots else {}
                elif edge[0] is not None:
                    seen.left_out = self._views
            if ends:
                node.register_hook(functools.partial(seen.add, ends))
        for (node, number), path in roots.items():
            node.register_prehook(functools.partial(seen.add, {number: (seen.incoming, path)}))

    def _input_at(self, edge: _Edge) -> str:
        return self._edges.get(edge) or self._leaves.get(id(getattr(edge[0], "variable", None)), "")


@dataclass
class _BackwardPass:
    done: Callable[[SeenGradients], None] | None
    again: Callable[[], None]
    guarded: Callable[[], AbstractContextManager[None]]  # Keeps our exceptions from the program.
    inputs: dict[str, Any]  # The node behind each, or None if no gradient can reach it.
    incoming: _Tensors = field(default_factory=dict)
    inner: _Tensors = field(default_factory=dict)  # What reaches a root from inside the call.
    outgoing: _Tensors = field(default_factory=dict)
    left_out: Sequence[str] = ()
    wanted: list[str] | None = None  # Once the pass has begun.
    is_whole: bool = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def add(self, ends: Mapping[int, tuple[_Tensors, str]], grads: Any, *_: object) -> None:
        if self.done is None:
            return self.again()
        if self.wanted is None:
            self.wanted = [path for path, node in self.inputs.items() if _is_wanted(node)]
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        was_whole, self.is_whole = self.is_whole, False
        with self.guarded(), disable_user_modes():
            for index, (sums, path) in ends.items():
                if (grad := grads[index]) is not None:
                    sums[path] = sums[path] + grad if path in sums else grad.detach().clone()
            self.is_whole = was_whole

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _finish(self) -> None:
        done, self.done = self.done, None
        with self.guarded():
            if done and self.is_whole:
                done(self._seen())

    def _seen(self) -> SeenGradients:
        assert self.wanted is not None
        wanted = [path for path in self.wanted if path not in self.left_out]
        seen = SeenGradients({}, {x: self.outgoing.get(x) for x in wanted}, left_out=self.left_out)
        seen.creates_graph = torch.is_grad_enabled()
        with disable_user_modes():
            for path, total in self.incoming.items():
                outer = total - self.inner[path] if path in self.inner else total
                if not path.startswith(_BASE):
                    seen.cotangents[path] = outer
                elif outer.norm() > 4 * torch.finfo(total.dtype).eps * total.norm():
                    seen.doubt = f"some came in through {path}"
        for held in (self.incoming, self.inner, self.outgoing, self.inputs):
            held.clear()
        return seen


def _is_wanted(node: Any) -> bool:
    try:
        return node is None or bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # It is a leaf that `autograd.grad` asks for.
        return True

"""Says when a difference comes from Inductor keeping more precision than the program asks for."""

import weakref
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from harness._torch.isolation import isolated
from harness._torch.ops.dispatching import Dispatched, EveryOp, tensors_in
from harness._torch.ops.places import Places, as_written
from harness._torch.triton.interpreter import interpreting_triton
from harness.checks.cell_run import cell_trial, result_of, run_cell
from harness.checks.verdict import CellResult
from harness.engine.cell import Cell
from harness.engine.play import PlayError
from harness.execute.trials import run_trial
from harness.graphs.notes import Place
from harness.model.errors import Location

EMULATE = "emulate_precision_casts"
_NARROW = (torch.float16, torch.bfloat16)
_WIDE = (torch.float32, torch.float64)
_REMEDY = f"A run with torch._inductor.config.{EMULATE} = True does what eager does."


@dataclass
class _Roundings:
    """Where eager rounds to half precision. Each list has the places in the order of their use."""

    round_trips: list[Place] = field(default_factory=list)  # Casts that are cast back.
    decisive: list[Place] = field(default_factory=list)  # What a comparison or an index depends on.
    others: list[Place] = field(default_factory=list)
    places: Places = field(default_factory=Places)
    made: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Place, bool]] = field(
        default_factory=weakref.WeakKeyDictionary
    )

    def see(self, call: Dispatched) -> Any:
        result = call.run(call.args, call.kwargs)
        if call.facts.is_view or call.facts.is_kernel or not call.tensors:
            return result
        is_cast, results = call.facts.name == "_to_copy", list(tensors_in(result))
        for place, was_cast in filter(
            None, (self.made.get(x.untyped_storage()) for x in call.tensors)
        ):
            if is_cast and was_cast and all(each.dtype in _WIDE for each in results):
                self.round_trips.append(place)
            is_decisive = any(not each.is_floating_point() for each in results)
            (self.decisive if is_decisive else self.others).append(place)
        for each in results:
            if each.dtype in _NARROW:
                is_narrowing = is_cast and call.tensors[0].dtype in _WIDE
                self.made[each.untyped_storage()] = as_written(self.places.here()), is_narrowing
        return result


def _roundings(cell: Cell) -> _Roundings:
    seen = _Roundings()
    with isolated(), interpreting_triton(cell.spec.device), suppress(PlayError):
        cell.play_eager(under=lambda: EveryOp(seen.see, enters_kernels=False), records=False)
    return _Roundings(seen.round_trips[:1], seen.decisive[:1], seen.others[:1])


def _emulated(cell: Cell) -> CellResult | None:
    """Runs the cell with the setting, unless that could change nothing."""
    configs = cell.spec.configs
    if configs["inductor"].get(EMULATE):
        return None
    spec = replace(
        cell.spec, configs={**configs, "inductor": {**configs["inductor"], EMULATE: True}}
    )
    again = replace(cell, spec=spec).under(cell.runner)
    return result_of(again, run_trial(cell_trial(lambda: run_cell(again))))


def _uses_inductor(cell: Cell, result: CellResult) -> bool:
    return not cell.consensus.is_shared and "post_grad" in result.logged_stages


def _said(place: Place, is_cast: bool) -> str:
    what = "drops the cast to half precision" if is_cast else "does not round to half precision"
    where = f" at {Location(place.file, place.line)}: `{place.code}`" if place.file else ""
    return f"By design, Inductor {what}{where}. {_REMEDY}"


def note_on_casts(cell: Cell, result: CellResult) -> list[str]:
    """Returns a note for a cell that passes, if a dropped cast moves its results."""
    if not (result.strays and _uses_inductor(cell, result)):
        return []

    def note() -> list[str]:
        if not (places := _roundings(cell).round_trips) or not (again := _emulated(cell)):
            return []
        # Other rounding may be left, as of a sum.
        is_mended = not (again.failures or again.skipped) and 2 * again.strays < result.strays
        return [_said(places[0], True)] if is_mended else []

    return cell.once(note_on_casts, note)


def cause_in_casts(cell: Cell, result: CellResult) -> str:
    """Returns a sentence for a cell with wrong values, if the setting mends them."""
    if not _uses_inductor(cell, result):
        return ""
    seen = cell.once(_roundings, lambda: _roundings(cell))
    if not (places := [*seen.round_trips, *seen.decisive, *seen.others]):
        return ""
    if not (again := _emulated(cell)) or again.failures or again.skipped:
        return ""
    return _said(places[0], bool(seen.round_trips))

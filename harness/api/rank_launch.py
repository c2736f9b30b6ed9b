"""Where a cell's ranks come from: processes of the harness's own, or the group that exists."""

import functools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from harness._torch import devices
from harness._torch.distributed import collectives, peers
from harness._torch.isolation import isolated
from harness._torch.triton.interpreter import interpreting_triton
from harness.api.rank_consensus import RankConsensus
from harness.checks.cell_run import result_of
from harness.checks.verdict import CellResult
from harness.engine.cell import Cell, Shared
from harness.engine.survey import survey
from harness.execute.choosing import staying_in_this_process
from harness.execute.rank_executor import rank_executor, ranks_lost
from harness.model.modes import Mode
from harness.model.outcome import Outcome
from harness.model.report import count

Folder = Callable[[], Path] | None
Judge = Callable[[Cell, Folder], CellResult]

_held: list[Cell] = []  # On a rank, a cell of the latest case, with all that its cells share.


def judge_on_ranks(cell: Cell, folder: Folder, judge: Judge) -> CellResult:
    size, world = cell.spec.ranks, peers.world_size()
    if size and not world and "TORCHELASTIC_RUN_ID" in os.environ:
        if cell.spec.device != "cpu":
            devices.select_gpu(devices.gpu_from_torchrun() or 0)
        torch.distributed.init_process_group("gloo" if cell.spec.device == "cpu" else None)
        world = peers.world_size()
    if not size:
        members = cell.once(_ranks_it_needs, lambda: _ranks_it_needs(cell)) if world > 1 else []
        if not members[1:]:
            return judge(cell, folder)
        outcome = _together(cell, members, folder, judge)
    elif size == world:
        outcome = _together(cell, range(size), folder, judge)
    elif world > 1:
        why = f"this process's group has {world}"
        outcome = Outcome.not_checked(f"The case has ranks={size}, and {why}.")
    elif cell.spec.device != "cpu" and (gpus := torch.cuda.device_count()) < size:
        why = f"this machine has {count(gpus, 'GPU')}"
        outcome = Outcome.not_checked(f"The case has ranks={size}, and {why}.")
    else:
        outcome = _on_own_ranks(cell, size, folder, judge)
    return result_of(cell, outcome)


def _ranks_it_needs(cell: Cell) -> Sequence[int]:
    """None for a case with no collective, which one rank may check by itself."""
    groups: set[tuple[int, ...]] = set()
    with collectives.noting_groups(groups), interpreting_triton(cell.spec.device), isolated():
        survey(replace(cell, shared=Shared()))
    return range(peers.world_size()) if len(groups) > 1 else next(iter(groups), ())


def _together(
    cell: Cell, ranks: Sequence[int], folder: Folder, judge: Judge
) -> Outcome[CellResult]:
    spec = cell.spec
    if spec.passes_rank:
        own = {"rank": torch.distributed.get_rank()}
        inputs = [replace(each, kwargs={**each.kwargs, **own}) for each in spec.inputs]
        cell = replace(cell, spec=replace(spec, inputs=inputs))
    try:
        with (
            peers.joined(ranks, spec.rank_timeout, bool(spec.ranks)) as joined,
            collectives.in_step(),
            staying_in_this_process(),
        ):
            consensus = RankConsensus(joined)
            result = judge(replace(cell, consensus=consensus), folder)
            failing = [x for each in result.findings for x in each.ranks]
            # What blame has added is that rank's.
            messages = consensus.gather((result.failures, result.notes))
            result.failures, result.notes = messages[failing[0] if failing else ranks[0]]
            return Outcome(value=result)
    except peers.RanksLostError as error:
        return ranks_lost(error.args[0], error.args[1:])


def _on_own_ranks(cell: Cell, size: int, folder: Folder, judge: Judge) -> Outcome[CellResult]:
    path = folder() if folder and cell.spec.blame else None
    outcome = rank_executor(size, cell.spec.device).run(
        lambda is_held: functools.partial(
            _serve, None if is_held else cell, cell.mode, path, judge
        ),
        cell.once(_on_own_ranks, object),
        cell.spec.rank_timeout,
    )
    if path:
        with suppress(OSError):  # It holds a reproducer.
            path.rmdir()
    return outcome


def _serve(sent: Cell | None, mode: Mode, path: Path | None, judge: Judge) -> Outcome[CellResult]:
    _held[:] = [sent or _held[0]]
    cell = replace(_held[0], mode=mode, runner=_held[0].spec.runners[mode.runner])
    outcome = _together(cell, range(peers.world_size()), (lambda: path) if path else None, judge)
    return replace(outcome, value=None) if torch.distributed.get_rank() else outcome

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
from harness.checks.cell_run import result_or_death
from harness.checks.verdict import CellResult
from harness.engine.cell import Cell, Shared
from harness.engine.survey import survey
from harness.execute import staying_in_this_process
from harness.execute.executor import Died, Unsent
from harness.execute.rank_executor import RanksDied, rank_executor
from harness.model.findings import Finding
from harness.model.modes import Mode
from harness.model.report import count

Folder = Callable[[], Path] | None
Judge = Callable[[Cell, Folder], CellResult]

RANKS_LOST = "ranks_lost"  # The code of a finding.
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
        answer = _together(cell, members, folder, judge) if members[1:] else judge(cell, folder)
    elif size == world:
        answer = _together(cell, range(size), folder, judge)
    elif world > 1:
        answer = Unsent(f"The case has ranks={size}, and this process's group has {world}.")
    elif cell.spec.device != "cpu" and (gpus := torch.cuda.device_count()) < size:
        answer = Unsent(f"The case has ranks={size}, and this machine has {count(gpus, 'GPU')}.")
    else:
        answer = _on_own_ranks(cell, size, folder, judge)
    if isinstance(answer, RanksDied):
        found = Finding("crash", RANKS_LOST, answer.how, answer.details, subject="Error")
        return CellResult().judged(cell.mode, [found], cell.known_bugs)
    return result_or_death(cell, answer)


def _ranks_it_needs(cell: Cell) -> Sequence[int]:
    """None for a case with no collective, which one rank may check by itself."""
    groups: set[tuple[int, ...]] = set()
    with collectives.noting_groups(groups), interpreting_triton(cell.spec.device), isolated():
        survey(replace(cell, shared=Shared()))
    return range(peers.world_size()) if len(groups) > 1 else next(iter(groups), ())


def _together(cell: Cell, ranks: Sequence[int], folder: Folder, judge: Judge) -> CellResult | Died:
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
            return result
    except peers.RanksLostError as error:
        return RanksDied(error.args[0], error.args[1:])


def _on_own_ranks(cell: Cell, size: int, folder: Folder, judge: Judge) -> CellResult | Died:
    executor = rank_executor(size, cell.spec.device)
    if died := executor.start():
        return died
    path = folder() if folder and cell.spec.blame else None
    case = cell.once(_on_own_ranks, object)
    sent = None if executor.holds is case else cell
    answer = executor.run(
        functools.partial(_serve, sent, cell.mode, path, judge), cell.spec.rank_timeout
    )
    if path:
        with suppress(OSError):  # It holds a reproducer.
            path.rmdir()
    if isinstance(answer, Died):
        return answer
    executor.holds = case
    assert isinstance(answer[0], CellResult)
    return answer[0]


def _serve(
    sent: Cell | None, mode: Mode, path: Path | None, judge: Judge
) -> CellResult | Died | None:
    _held[:] = [sent or _held[0]]
    cell = replace(_held[0], mode=mode, runner=_held[0].spec.runners[mode.runner])
    answer = _together(cell, range(peers.world_size()), (lambda: path) if path else None, judge)
    return answer if isinstance(answer, Died) or not torch.distributed.get_rank() else None

"""Makes one result of those of a cell's ranks."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from harness._torch.distributed import peers
from harness.checks.verdict import CellResult
from harness.engine.crashes import OF_PEER
from harness.model.findings import Finding


def of_all_ranks(own: Iterable[Finding]) -> list[Finding]:
    """Each fault once, with its ranks."""
    if not peers.current():
        return list(own)
    merged: dict[Hashable, Finding] = {}
    for rank, found in peers.gather(list(own)).items():
        for each in (each for each in found if each.code != OF_PEER):
            first = merged.setdefault(each.identity, each)
            merged[each.identity] = replace(first, ranks=sorted({*first.ranks, *each.ranks, rank}))
    return list(merged.values())


def merged_result(own: CellResult, found: Sequence[Finding]) -> CellResult:
    """It has the log of the first rank that is wrong, and the graphs of all."""
    if not peers.current():
        return own
    results = peers.gather(own)
    result = results[found[0].ranks[0] if found else min(results)]
    result.notes = [note for each in results.values() for note in each.notes]
    result.unchecked = [*dict.fromkeys(x for each in results.values() for x in each.unchecked)]
    if all(each.graphs for each in results.values()):
        first, *others = results.values()
        printouts = {rank: results[rank].printout for rank in list(results)[1:]}
        result.printout = replace(first.printout, other_ranks=printouts)
        are_alike = all(each.graphs == first.graphs for each in others)
        result.graphs = first.graphs if are_alike else result.printout.texts()
    return result

"""`RankConsensus`: has the ranks of a cell agree wherever their own data could part them."""

import inspect
import itertools
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from harness._torch.distributed import collectives, peers
from harness.checks.verdict import CellResult
from harness.compare.leaves import as_tensor
from harness.model.consensus import Consensus, FindingError, Rerunnable, Stop
from harness.model.errors import NotApplicableError, first_line
from harness.model.findings import Finding

_T = TypeVar("_T")
_Item = TypeVar("_Item", bound=Hashable)
_Wish = tuple[int, int, bool]  # Whose rerun, its number, and whether it is faithful.
_OF_PEER = "of_peer"  # The code of a finding that the rank which raised gives better.


@dataclass(frozen=True)
class _Ending:
    said: str
    phase: str
    call: int
    is_not_applicable: bool
    is_cause: bool  # If not, it has only missed a rank that had stopped.

    @property
    def weight(self) -> tuple[bool, bool]:
        return self.is_not_applicable, self.is_cause


class RankConsensus(Consensus):
    """All ranks must ask the same questions, from the same lines."""

    is_shared = True

    def __init__(self, own: peers.Peers) -> None:
        self._peers, self.index, self.size = own, own.rank, peers.world_size()
        self._voted_on: Sequence[Rerunnable] = ()

    def gather(self, value: _T, topic: str = "") -> dict[int, _T]:
        """Returns each rank's value. Without a `topic`, all must have come by the same line."""
        frames = traceback.walk_stack(inspect.currentframe())
        askers = (
            f"{x.f_code.co_name}:{line}" for x, line in frames if x.f_code.co_filename != __file__
        )
        topic = topic or next(askers)
        return dict(zip(self._peers.ranks, self._peers.meet(value, topic), strict=True))

    def any(self, value: object) -> bool:
        return any(self.gather(bool(value)).values())

    def first(self, value: _T) -> _T:
        return next(filter(None, self.gather(value).values()), value)

    def pooled(self, items: Iterable[_Item]) -> list[_Item]:
        # The longest list goes first, since it tells the most of their order.
        lists = sorted(self.gather(list(items)).values(), key=len, reverse=True)
        return list(dict.fromkeys(itertools.chain(*lists)))

    def common(self, items: Iterable[_Item]) -> list[_Item]:
        first, *others = self.gather(list(items)).values()
        return [item for item in first if all(item in each for each in others)]

    def findings(self, own: Iterable[Finding]) -> list[Finding]:
        merged: dict[Hashable, Finding] = {}
        for rank, found in self.gather(list(own)).items():
            for each in (each for each in found if each.code != _OF_PEER):
                first = merged.setdefault(each.identity, each)
                ranks = sorted({*first.ranks, *each.ranks, rank})
                merged[each.identity] = replace(first, ranks=ranks)
        return list(merged.values())

    def result(self, own: Any, found: Sequence[Finding]) -> Any:
        """Returns the result of the first rank that is wrong, with the graphs of all."""
        results: dict[int, CellResult] = self.gather(own)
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

    def where_it_shows(self, finding: Finding, task: Callable[[], _T]) -> _T:
        chosen = finding.ranks[0]
        return self.gather([task()] if self.index == chosen else [])[chosen][0]

    def stop(self, error: BaseException | None, phase: str, call: int) -> Stop | None:
        if isinstance(error, peers.RanksLostError):
            return None
        collectives.wait_for_all()
        own = None
        if error is not None:
            is_skip = isinstance(error, NotApplicableError)
            is_cause = not isinstance(error, collectives.OutOfStepError)
            said = str(error) if is_skip else first_line(error)
            own = _Ending(said, phase, call, is_skip, is_cause)
        endings = {
            rank: each for rank, each in self.gather(own, "the end of a run").items() if each
        }
        if not endings:
            return None
        rank, cause = max(endings.items(), key=lambda each: each[1].weight)
        if own and own.weight == cause.weight:
            return None
        if cause.is_not_applicable:
            return Stop(NotApplicableError(cause.said), cause.phase, cause.call)
        said = f"rank {rank} raised {cause.said}"
        return Stop(FindingError(said, Finding("crash", _OF_PEER, said)), cause.phase, cause.call)

    def unwaited(self, values: Mapping[str, object]) -> set[str]:
        tensors = {path: each for path, each in values.items() if as_tensor(each) is not None}
        found = {path for path, each in tensors.items() if collectives.is_unwaited(each)}
        collectives.wait_for_all()
        return found

    @contextmanager
    def voting_on(self, *reruns: Rerunnable) -> Iterator[None]:
        """Has a rank with no doubt left still make the reruns that the others want."""
        self._voted_on = reruns
        yield
        while self._grant(None):
            pass
        self._voted_on = ()

    def rerun(self, reruns: Rerunnable, number: int, faithful: bool) -> None:
        wish = [id(each) for each in self._voted_on].index(id(reruns)), number, faithful
        while self._grant(wish) != wish:
            pass

    def _grant(self, wish: _Wish | None) -> _Wish | None:
        if chosen := min(filter(None, self.gather(wish, "a rerun").values()), default=None):
            self._voted_on[chosen[0]].make(*chosen[1:])
        return chosen

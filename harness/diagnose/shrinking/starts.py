"""The parts of a graph in which a failure is looked for, from the stretch outwards."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from harness.diagnose.shrinking.cutting import Candidate, Cutter
from harness.diagnose.shrinking.program import Program
from harness.graphs.notes import Place
from harness.model.findings import Finding

_FEW = 24  # Statements. So small a graph is taken whole.
_NEAR, _FAR = 8, 48
_MOST_REPEATS = 32


def parts_of(program: Program, finding: Finding) -> Iterator[Candidate]:
    """Yields ever more of the graph, but not all of a large one."""
    cutter, size = Cutter(program), len(program.statements)
    if size <= _FEW:
        yield from whole(program)
        return
    stretch = _stretch(program, finding)
    near, far = (_around(stretch, reach, size) for reach in (_NEAR, _FAR))
    rare, firsts = (_with_neighbours(program, each) for each in _without_repeats(program))
    is_rewritten = program.like.spec.passes or program.like.runner.may_rewrite
    tried: list[Collection[int]] = [set()]
    for kept in (stretch, near, rare, far, firsts):
        if kept not in tried and 2 * len(kept) < size:
            tried.append(kept)
            yield from _calls(functools.partial(cutter.keeping, kept), program)
        if kept is near and near and is_rewritten:
            yield functools.partial(_repeated, cutter, near)


def whole(program: Program) -> Iterator[Candidate]:
    everything = range(len(program.statements))
    is_whole = program.has_data
    return _calls(lambda: program if is_whole else Cutter(program).keeping(everything), program)


def _calls(make: Candidate, program: Program) -> Iterator[Candidate]:
    yield lambda: replace(made := make(), calls=made.calls[-1:])
    if program.calls[1:]:
        yield make


def _stretch(program: Program, finding: Finding) -> set[int]:
    places = list(enumerate(each.place for each in program.statements))
    found = {at for at, x in places if any(_is_at(x, *each) for each in finding.stretch)}
    in_module = {at for at, x in places if finding.module and x.module.endswith(finding.module)}
    return found or in_module


def _is_at(place: Place, module: str, file: str, line: int) -> bool:
    if (place.file, place.line) != (file, line):
        return False
    # Dynamo and eager may start a module's path at different objects.
    short, long = sorted([place.module, module], key=len)
    return long == short or bool(short and long.endswith(f".{short}"))


def _around(indices: set[int], reach: int, size: int) -> set[int]:
    return {x for at in indices for x in range(max(at - reach, 0), min(at + reach + 1, size))}


def _without_repeats(program: Program) -> tuple[set[int], set[int]]:
    """Returns the statements that are in no layer, and those with the first layer's."""
    keys = [(x.place.file, x.place.line, x.op) for x in program.statements]
    counts = Counter(keys)
    layers = Counter(counts[each] for each in keys).most_common(1)[0][0]
    seen: Counter[object] = Counter()
    firsts = set()
    for index, key in enumerate(keys):
        seen[key] += 1
        if counts[key] < layers or seen[key] <= math.ceil(counts[key] / layers):
            firsts.add(index)
    return {at for at, key in enumerate(keys) if 2 * counts[key] <= layers}, firsts


def _with_neighbours(program: Program, indices: set[int]) -> set[int]:
    """A bug may need that a value is computed in the graph, or is used there."""
    own = [program.statements[each] for each in indices]
    reads, sets = ({name for x in own for name in getattr(x, word)} for word in ("reads", "sets"))
    sets = {name for name in sets if sum(name in x.reads for x in program.statements) <= _NEAR}
    return indices | {
        index
        for index, each in enumerate(program.statements)
        if reads & set(each.sets) or sets & set(each.reads)
    }


def _repeated(cutter: Cutter, kept: set[int]) -> Program:
    """Repeats the part until it has each of its ops about as often as the graph."""
    part = cutter.keeping(kept)
    had, has = (Counter(x.op for x in each.statements) for each in (cutter.program, part))
    repeats = max((math.ceil(had[op] / number) for op, number in has.items()), default=1)
    return replace(part, calls=part.calls[-1:], repeats=min(repeats, _MOST_REPEATS))

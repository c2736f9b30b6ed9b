"""The parts of a graph in which a failure is looked for, from the stretch outwards."""

import functools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from harness.diagnose.shrinking.cutting import Candidate, Cutter
from harness.diagnose.shrinking.program import Program
from harness.diagnose.shrinking.simplifying import smaller_sizes
from harness.graphs.notes import Place
from harness.model.findings import Finding

_FEW = 24  # Statements. So small a graph is taken whole.
_NEAR, _FAR = 8, 48
_KERNEL = re.compile(r"torch\.ops\.(?!aten\.|prims\.|higher_order\.)")


def parts_of(program: Program, finding: Finding) -> Iterator[Candidate]:
    """Yields ever more of the graph, but not all of a large one."""
    cutter, size = Cutter(program), len(program.statements)
    if size <= _FEW:
        yield from whole(program)
        return
    _ = cutter.facts  # Here, or each trial would run the graph for them.
    stretch = _stretch(program, finding)
    near, far = (_around(stretch, reach, size) for reach in (_NEAR, _FAR))
    rare, firsts = (_with_neighbours(program, each) for each in _without_repeats(program))
    is_rewritten = program.like.spec.passes or program.like.runner.may_rewrite
    tried: list[Collection[int]] = [set()]
    # A kernel may not survive made-up arguments, such as a handle. So they are left out at first.
    kernels = {at for at in near if _KERNEL.match(program.statements[at].op)}
    if kernels and stretch - kernels and not program.has_data:
        yield from _calls(functools.partial(cutter.keeping, stretch - kernels), program)
        if is_rewritten:
            plain = functools.partial(_repeated, cutter, stretch - kernels, stretch - kernels)
            yield functools.partial(_in_miniature, plain)
    for kept in (stretch, near, rare, far, firsts):
        if kept not in tried and 2 * len(kept) < size:
            tried.append(kept)
            yield from _calls(functools.partial(cutter.keeping, kept), program)
        if kept is near and near and is_rewritten:
            repeated = [functools.partial(_repeated, cutter, stretch, x) for x in (stretch, near)]
            yield from (functools.partial(_in_miniature, each) for each in repeated)
            yield repeated[-1]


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


def _in_miniature(make: Candidate) -> Program:
    """Its copies of the real operands would cost as much as the model."""
    program = make().with_tensors(lambda _, x: x if x.base else x.filled(next(x.fills())))
    return next(smaller_sizes(program))()


def _repeated(cutter: Cutter, stretch: set[int], near: set[int]) -> Program:
    """Repeats the stretch, with one of each other op near it, about as often as the graph does."""
    statements, views = cutter.program.statements, cutter.facts.views
    own = {statements[each].op for each in stretch}
    others = {
        each.op: index
        for index, each in enumerate(statements)
        if index in near and each.op not in own and not any(views.get(x) for x in each.sets)
    }
    part = cutter.keeping([*stretch, *others.values()])
    had, has = (Counter(x.op for x in each) for each in (statements, part.statements))
    repeats = max((math.ceil(had[op] / number) for op, number in has.items()), default=1)
    line = statements[max(stretch)]
    layers = sum((x.op, x.place.line) == (line.op, line.place.line) for x in statements)
    # A layer has two norms, and there is one more at an end.
    return replace(part, calls=part.calls[-1:], repeats=min(repeats, 2 * layers + 1))

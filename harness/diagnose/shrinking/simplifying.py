"""The ways to make a program simpler. Each yields candidates, the boldest first."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch

from harness.diagnose.reproducer.literals import literal
from harness.diagnose.shrinking.cutting import Candidate, Cutter, with_numbers
from harness.diagnose.shrinking.inputs import COMPUTED, LEAF, NORMAL, ONES, ZEROS, TensorInput
from harness.diagnose.shrinking.program import Program

Simplifier = Callable[[Program], Iterator[Candidate]]
_SMALL = 4  # Up to here a number may as well be a dimension's index, so it is left alone.
_PLAIN_WORDS = {"shapes": "static", "functionalization": "v2", "grad": "default"}


def _candidate(program: Program) -> Candidate:
    return lambda: program


def plainer_mode(program: Program) -> Iterator[Candidate]:
    like = program.like
    for axis, word in _PLAIN_WORDS.items():
        if getattr(like.mode, axis) not in ("", word):
            mode = like.mode._replace(**{axis: word})
            new = replace(program, like=replace(like, mode=mode))
            yield _candidate(new.with_tensors(_untracked) if axis == "grad" else new)


def fewer_settings(program: Program) -> Iterator[Candidate]:
    like, spec = program.like, program.like.spec
    specs = [replace(spec, autocast=None)] if spec.autocast else []
    names = [(config, name) for config, each in spec.configs.items() for name in each]
    others = [each for each in names if each[1] not in spec.passes]
    for gone in [others] * bool(others[1:]) + [[each] for each in names]:
        configs = {
            config: {name: value for name, value in each.items() if (config, name) not in gone}
            for config, each in spec.configs.items()
        }
        specs.append(replace(spec, configs=configs))
    yield from (_candidate(replace(program, like=replace(like, spec=each))) for each in specs)


def _untracked(name: str, each: TensorInput) -> TensorInput:
    return replace(each, grad="")


def fewer_calls(program: Program) -> Iterator[Candidate]:
    for index in range(len(program.calls) - 1):
        yield _candidate(
            replace(program, calls=[*program.calls[:index], *program.calls[index + 1 :]])
        )


def fewer_statements(length: int, program: Program) -> Iterator[Candidate]:
    """Leaves out each run of that length, the last first."""
    cutter, size = Cutter(program), len(program.statements)
    for end in range(size, 0, -length) if length < size else ():
        kept = [each for each in range(size) if not end - length <= each < end]
        yield functools.partial(cutter.keeping, kept)


def only_the_end(program: Program) -> Iterator[Candidate]:
    """Some statements can only go together, as those that begin and end a `vmap` do."""
    cutter, size = Cutter(program), len(program.statements)
    for length in (each for each in (1, 3) if 2 * each < size):
        yield functools.partial(cutter.keeping, range(size - length, size))


def fewer_results(program: Program) -> Iterator[Candidate]:
    cutter, names = Cutter(program), list(program.returned)
    length = 2 * len(names) if any(cutter.facts.written.values()) else len(names)
    while length > 1:
        length = math.ceil(length / 2)
        for start in range(0, len(names), length):
            kept = [*names[:start], *names[start + length :]]
            yield functools.partial(cutter.without_dead_code, kept)


def fewer_steps(program: Program) -> Iterator[Candidate]:
    """Puts an operand in the place of a result of the same shape."""
    cutter = Cutter(program)
    forms = cutter.facts.forms
    for index, each in enumerate(program.statements):
        if each.value and (name := each.sets[0]) in forms:
            for other in dict.fromkeys(x for x in each.reads if forms.get(x) == forms[name]):
                later = [x.substituted({name: other}) for x in program.statements[index + 1 :]]
                new = replace(
                    program,
                    statements=[*program.statements[:index], *later],
                    returned=[other if x == name else x for x in program.returned],
                )
                yield functools.partial(_without_dead_code, new)


def _without_dead_code(program: Program) -> Program:
    return Cutter(program).without_dead_code(program.returned)


def plainer_inputs(program: Program) -> Iterator[Candidate]:
    """Tries each change on all inputs, and then on each."""
    changes: list[Callable[[TensorInput], TensorInput]] = [
        lambda x: replace(
            _with_own_memory(x), grad="", is_parameter=False, order=(), shape=x.sizes
        ),
        lambda x: replace(x, grad=""),
        lambda x: replace(x, is_parameter=False),
        _with_own_memory,
        lambda x: replace(x, order=(), shape=x.sizes),
        lambda x: replace(x, grad=LEAF if x.grad == COMPUTED else x.grad),
    ]
    for number, change in enumerate(changes):
        for names in [program.parameters, *([x] for x in program.parameters if number)]:
            new = program.with_tensors(lambda k, v, c=change, n=names: c(v) if k in n else v)  # type: ignore[misc]
            yield _candidate(new.without_idle_inputs())
    numbers = [x for x in program.parameters if literal(program.calls[0][x])]
    for name in numbers:
        yield _candidate(with_numbers(program, {name: [call[name] for call in program.calls]}))


def _with_own_memory(each: TensorInput) -> TensorInput:
    if not each.base:
        return each
    new = replace(each, base="", strides=(), offset=0, is_recast=False)
    return new.filled(next(new.fills()))


def made_up_data(program: Program) -> Iterator[Candidate]:
    """Replaces the data of all inputs, of all floats, of a half of those, and then of each."""
    real = {name: each for _, name, each in program.tensors if each.data is not None}
    floats = [name for name, each in real.items() if each.dtype.is_floating_point]
    half = len(floats) // 2
    for names in (real, floats, floats[:half], floats[half:]):
        if len(names) > 1:
            yield _candidate(_filled(program, {x: next(real[x].fills()) for x in names}))
    for name, each in real.items():
        yield from (_candidate(_filled(program, {name: fill})) for fill in each.fills())


def _filled(program: Program, fills: Mapping[str, str]) -> Program:
    return program.with_tensors(lambda k, v: v.filled(fills[k]) if k in fills else v)


def less_data(program: Program) -> Iterator[Candidate]:
    """Keeps a part of the data that cannot be replaced, and then fewer of their digits."""
    for index, name, each in program.tensors:
        for smaller in () if each.data is None else _with_less_data(each, each.data):
            calls = list(program.calls)
            calls[index] = {**calls[index], name: smaller}
            yield _candidate(replace(program, calls=calls))


def _with_less_data(each: TensorInput, data: torch.Tensor) -> Iterator[TensorInput]:
    size, is_float = len(data), each.dtype.is_floating_point
    rests = [each.fill] if size < each.numel else [NORMAL if is_float else ZEROS, ONES]
    halves = [(0, size // 2), (size // 2, size), (size // 4, size - size // 4)]
    for (start, end), rest in itertools.product(halves, rests):
        if 0 < end - start < size:
            yield replace(each, data=data[start:end], at=each.at + start, fill=rest)
    for digits in (1, 3) if is_float and size <= _SMALL**3 else ():
        rounded = [float(f"{number:.{digits}g}") for number in data.tolist()]
        yield replace(each, data=data.new_tensor(rounded))


def smaller_sizes(program: Program) -> Iterator[Candidate]:
    """Changes a size in the inputs and in the statements alike, and its products with it."""
    facts = Cutter(program).facts
    shapes = [form[0] for form in facts.forms.values()]  # type: ignore[index]
    shapes += [x.shape for _, name, x in program.tensors if name in program.parameters]
    sizes = sorted({size for shape in shapes for size in shape if size > 1})
    factors: dict[int, tuple[int, int]] = {}
    for one, other in itertools.combinations_with_replacement(sizes, 2):
        factors.setdefault(one * other, (one, other))
    large = [each for each in sizes if each > _SMALL]

    def with_products(new: dict[int, int]) -> dict[int, int]:
        for size in (each for each in large if each in factors and each not in new):
            new[size] = math.prod(new.get(each, each) for each in factors[size])
        return new

    for chosen in ([each for each in large if each not in factors], large):
        # Sizes that differ go on doing so, since equal ones have bugs of their own.
        free = (each for each in itertools.count(2) if each not in sizes)
        new = {size: min(size, next(free)) for size in chosen}
        yield _candidate(_resized(program, with_products(new)))
    for size in reversed(large):
        for each in dict.fromkeys(x for x in (2, _SMALL, 8, 17, size // 2) if x < size):
            yield _candidate(_resized(program, with_products({size: each})))


def _resized(program: Program, sizes: Mapping[int, int]) -> Program:
    new = program.with_tensors(lambda k, v: v.resized(sizes) if k in program.parameters else v)
    calls = []
    for call in map(dict, new.calls):
        views = [x for x in call.values() if isinstance(x, TensorInput) and x.base]
        for name in {each.base for each in views}:
            base = call[name]
            assert isinstance(base, TensorInput)
            reach = max(each.reach for each in views if each.base == name)
            size = min(-(-reach // base.dtype.itemsize), base.numel)
            call[name] = replace(base, shape=(size,)).with_data_of(base)
        calls.append({k: sizes.get(v, v) if type(v) is int else v for k, v in call.items()})
    return replace(new, statements=[x.resized(sizes) for x in new.statements], calls=calls)

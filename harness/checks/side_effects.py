"""What a call does besides computing: the ops that it calls for their effect, and its draws."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness._torch.ops.kernels import can_be_watched
from harness._torch.ops.library import Op, has_registered_effect
from harness.capture.state import State
from harness.compare.snapshot import Call, Snapshot
from harness.graphs.canonical import display_op_name
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.report import count
from harness.model.unchecked import Unchecked

EFFECT, GENERATOR = "effect", "generator"  # The codes of findings.

DECLARE = (
    "Declare the write: pass what it changes as `Tensor(a!)` (mutates_args). Or register the "
    "effect: my_op.register_effect(torch.library.EffectType.ORDERED)."
)
COPY = "Keep a `.clone()` of the argument. Compiled code reuses its memory once the op returns."
TAG = "Define the op with tags=(torch.Tag.nondeterministic_seeded,)."
_SHOWN = 6


def effect_differences(eager: Call, compiled: Call, state: State) -> Iterator[Finding]:
    """Finds the calls with an effect that are dropped, repeated or out of order."""
    ops = {display_op_name(op.name()): op for op in state.effects}
    expected, actual = (collections.Counter(n for n, _ in x.effects) for x in (eager, compiled))
    # A pass may put another op in the place of one that also computes something.
    names = [name for name, op in ops.items() if state.effects[op] or actual[name]]
    unlike = [name for name in names if expected[name] != actual[name]]
    for name in unlike:
        verb = "drops" if actual[name] < expected[name] else "repeats"
        times = f"eager calls it {count(expected[name], 'time')}, compiled code {actual[name]}"
        headline = f"The compiled code {verb} {name}, which has an effect: {times}"
        yield _blaming(Finding("mutation", EFFECT, headline, observed=verb), ops[name])
    orders = [[each for each in call.effects if each[0] in names] for call in (eager, compiled)]
    if not unlike and orders[0] != orders[1]:
        first = next(
            at for at, (one, other) in enumerate(zip(*orders, strict=True)) if one != other
        )
        details = [
            f"{side}: {', '.join(f'{name}({words})' for name, words in order[first:][:_SHOWN])}"
            for side, order in zip(("eager", "compiled"), orders, strict=True)
        ]
        headline = f"The compiled code reorders calls that have an effect, from call {first + 1} on"
        found = Finding("mutation", EFFECT, headline, details, observed="reorders")
        yield _blaming(found, ops[orders[0][first][0]])


def with_remedy(finding: Finding, state: State) -> Finding:
    """Says which op is behind a difference in something that only its kernel reaches."""
    if (op := state.users.get(finding.subject)) is None or finding.remedy:
        return finding
    name = display_op_name(op.name())
    if op in state.retained_args and finding.subject not in state.given:
        why = f"{name} keeps an argument, and compiled code overwrites it or passes it a copy."
        return replace(finding, details=[*finding.details, why], remedy=COPY, op=name)
    if finding.subject in state.given:
        why = f"{name} has an effect, and gets other values, or gets them in another order."
        return replace(finding, details=[*finding.details, why])
    why = f"The kernel of {name} reaches it, which its schema does not say."
    return replace(finding, details=[*finding.details, why], remedy=DECLARE)


def _blaming(finding: Finding, op: Op) -> Finding:
    name = display_op_name(op.name())
    if has_registered_effect(op):  # Its author has done all that can be done.
        return replace(finding, subject=name)
    return replace(finding, subject=name, op=name, remedy=DECLARE)


def generator_differences(eager: Call, compiled: Call, state: State, may_compile: bool) -> Outcome:
    outcome = Outcome()
    for name, (start, expected) in eager.generators.items():
        actual = compiled.generators.get(name, (start, expected))[1]
        # A backend may draw numbers of its own while it compiles.
        if actual == expected or (start == expected and may_compile):
            continue
        if state.has_idle_draws and (actual != start or not state.draws):
            text = f"{name}'s generator: the case draws numbers that it does not use."
            outcome.unchecked.append(Unchecked("state", f"The progress of {text}"))
            continue
        how = "is left elsewhere than in eager, so later draws differ"
        if start in (actual, expected):
            how = "moves only when compiled"
        if start == actual:
            how = "does not move when compiled, so the next call draws the same numbers again"
        headline = f"{name}'s random generator {how}"
        outcome.findings.append(Finding("mutation", GENERATOR, headline, subject=name))
    return outcome


def unwatched(state: State) -> Iterator[Unchecked]:
    for op in {*state.effects, *state.retained_args}:
        if not can_be_watched(op):
            text = f"The calls of {display_op_name(op.name())}, which has an effect, can't be seen."
            yield Unchecked("effect", text)


def lost_effects(
    eager: Sequence[tuple[Op, str]], compiled: Sequence[tuple[Op, str]], state: State
) -> Iterator[Finding]:
    """Compares the calls of the ops that are made for their effect alone."""

    def as_call(kernels: Sequence[tuple[Op, str]]) -> Call:
        named = [
            (display_op_name(op.name()), words) for op, words in kernels if op in state.effects
        ]
        return Call(Snapshot(), Snapshot(), set(), effects=named)

    return effect_differences(as_call(eager), as_call(compiled), state)

"""Says where values first go wrong, and makes one finding of all that follows from it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.checkpoints.trace import Step, Trace
from harness.checks.stretches import WrongStretch
from harness.compare.closeness import distance
from harness.compare.elements import BIAS, VALUES
from harness.compare.snapshot import Call, passes_of
from harness.graphs.canonical import display_op_name
from harness.graphs.notes import Place
from harness.model.errors import Location
from harness.model.findings import Depth, Finding

STRETCH = "stretch"  # The code of a finding that the results alone would not show.
_LINES, _PATHS = 8, 3
_WRITES = 2  # Up to so many wrong arguments each keep their finding, with its map of the writes.


def located(
    found: Sequence[Finding], wrong: WrongStretch | None, trace: Trace, replayed: Sequence[Call]
) -> list[Finding]:
    """Adds the stretch to the first finding on values, and folds the later ones into that."""
    values = [each for each in found if each.code in (VALUES, BIAS)]
    if not values or not (wrong or trace.taken or trace.fused):
        return list(found)
    first = next((x for x in values if (x.kind == "gradient") == _is_backward(wrong)), values[0])
    if wrong:
        steps, lines = _steps_of(wrong, trace), [_sentence(wrong, trace), *wrong.difference.details]
    else:
        call = replayed[first.call] if first.call < len(replayed) else None
        call = call.backward or call if call and first.kind == "gradient" else call
        if not call or (maker := call.makers.get(first.subject)) is None:
            return list(found)
        steps = [trace.steps[each] for each in trace.last_stretch(maker)]
        lines = [f"It goes wrong{_within(steps)}, after the last checkpoint on its way."]
        values = [first]
    writes = [each for each in values if each.kind == "mutation"]
    folded = [x for x in values if x is not first and (x not in writes or len(writes) > _WRITES)]
    if folded:
        lines.append(f"It also reaches {_listed([f'`{each.subject}`' for each in folded])}.")
    details = [*first.details, *lines[:1], *(f"  {x}" for x in (*lines[1:], *_op_lines(steps)))]
    new = replace(first, details=details, module=_module(steps), depths=_depths(trace, wrong))
    new = replace(new, stretch=_lines_of(steps))
    return [new if each is first else each for each in found if each not in folded]


def stretch_finding(
    wrong: WrongStretch,
    trace: Trace,
    eager: Sequence[Call],
    compiled: Sequence[Call],
    took_kernels: bool = False,
) -> Finding:
    """Makes the finding of a fault that is lost in the results' noise."""
    steps, index = _steps_of(wrong, trace), wrong.meeting.call.call
    reached = sorted(_reached(eager[index:][:1], compiled[index:][:1], wrong), reverse=True)
    how_far = "It changes no result of this call."
    if took_kernels:
        how_far = (
            "How far that reaches is not known, since eager goes on from the kernels' results."
        )
    elif reached:
        shown = [f"`{path}` by {share:.2g} of its norm" for share, path in reached]
        how_far = f"With the rounding noise of all layers, eager differs in {_listed(shown)}."
    return Finding(
        "gradient" if _is_backward(wrong) else "output",
        STRETCH,
        _sentence(wrong, trace).removesuffix("."),
        [*wrong.difference.details, *_op_lines(steps), how_far],
        subject=_module(steps),
        call=index,
        module=_module(steps),
        depths=_depths(trace, wrong),
        stretch=_lines_of(steps),
    )


def _lines_of(steps: Sequence[Step]) -> tuple[tuple[str, str, int], ...]:
    return tuple(dict.fromkeys((x.place.module, x.place.file, x.place.line) for x in steps))


def _is_backward(wrong: WrongStretch | None) -> bool:
    return bool(wrong and wrong.meeting.call.is_backward)


def _reached(
    eager: Sequence[Call], compiled: Sequence[Call], wrong: WrongStretch
) -> Iterator[tuple[float, str]]:
    for one, other in zip(passes_of(eager), passes_of(compiled), strict=False):
        for path in one.after.views if one.is_backward == _is_backward(wrong) else ():
            own, theirs = one.after.numbers(path), other.after.numbers(path)
            if own is not None and theirs is not None and (share := distance(own, theirs)):
                yield share, path


def _steps_of(wrong: WrongStretch, trace: Trace) -> list[Step]:
    meeting = wrong.meeting
    own: list[int] = []
    for each, steps in trace.stretches():
        # A fused op has replaced the ops of all its results.
        if each is meeting or (each.is_fused and meeting.is_fused and each.call is meeting.call):
            own += steps
        if each is meeting:
            break
    last = meeting.spots[0][0] if meeting.maker is None else meeting.maker
    return [trace.steps[each] for each in own or [last]]


def _last(steps: Sequence[Step]) -> Step:
    return next((each for each in reversed(steps) if each.computes), steps[-1])


def _module(steps: Sequence[Step]) -> str:
    return _last(steps).place.module


def _within(steps: Sequence[Step]) -> str:
    last = _last(steps)
    of = "the backward pass of " if last.is_backward else ""
    if last.place.module:
        return f" in {of}`{last.place.module}`"
    return f" in {of}{last.op}" + (f" at {_line(last.place)}" if last.place.file else "")


def _sentence(wrong: WrongStretch, trace: Trace) -> str:
    meeting, steps = wrong.meeting, _steps_of(wrong, trace)
    how = wrong.difference.headline.removeprefix(f"`{meeting.name}` ")
    op, user = display_op_name(meeting.call.op.name()), trace.steps[meeting.spots[0][0]]
    if meeting.is_fused:
        replaced = _listed(list(dict.fromkeys(x.op for x in steps if x.computes)) or [user.op])
        what = f"compiled code calls {op} in the place of {replaced}, and its result"
    else:
        where = f" in `{user.place.module}`" if user.place.module else ""
        what = f"what {op}{where} gets as `{meeting.spots[0][1]}`"
    return f"Values first go wrong{_within(steps)}: {what} {how}."


def _line(place: Place) -> str:
    return str(Location(place.file, place.line)).rpartition("site-packages/")[2]


def _op_lines(steps: Sequence[Step]) -> Iterator[str]:
    yield "The stretch that computes it:"
    groups = [(place, list(same)) for place, same in itertools.groupby(steps, lambda x: x.place)]
    if len(groups) > _LINES:
        yield f"  {sum(len(same) for _, same in groups[:-_LINES])} earlier ops"
    for place, same in groups[-_LINES:]:
        ops = ", ".join(x.op.removeprefix("aten::").partition(".")[0] for x in same)
        where = [place.module, _line(place) if place.file else ""]
        yield (
            f"  {ops}"
            + "".join(f", {word} {x}" for word, x in zip(("in", "at"), where, strict=True) if x)
            + (f": {place.code}" if place.code else "")
        )


def _listed(items: Sequence[str]) -> str:
    rest = f" and {len(items) - _PATHS} more" if len(items) > _PATHS else ""
    return ", ".join(items[:_PATHS]) + rest


def _depths(trace: Trace, wrong: WrongStretch | None) -> tuple[Depth, ...]:
    """Returns the distance at each checkpoint of the call that is wrong."""
    call = wrong.meeting.call.call if wrong else 0
    return tuple(
        Depth(
            _module([trace.steps[each] for each in steps]),
            min(meeting.closeness.distance, 1e9),
            min(meeting.closeness.noise, 1e9),
            bool(wrong and meeting is wrong.meeting),
        )
        for meeting, steps in trace.stretches()
        if steps and meeting.call.call == call
        if meeting.closeness.noise or not meeting.closeness.agrees
    )

"""Whether a backward formula is the derivative of its forward.

It fails only where the estimates converge and disagree with it. Any other doubt is listed.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.capture.frozen_call import FrozenCall, argument_of
from harness.checks.contracts import rules
from harness.checks.contracts.rules import breach
from harness.checks.contracts.slopes import Fit, Slope, Slopes, flat
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.unchecked import Unchecked
from harness.subjects.eager_op_call import Forward, signed_ones

MOST_ELEMENTS = 1 << 22  # In a call's arguments. Each step keeps them, and the results, in float64.
_DIRECTIONS, _ELEMENTS = 4, 8
_MOST_IF_BRIEF = 4  # Results, and arguments.
_REMEDY = (
    "Mend the formula. For a result that has no gradient, call ctx.mark_non_differentiable, and "
    "for an argument that has none, raise if ctx.needs_input_grad asks for it."
)
_GAPS = {
    Fit.FLAT: "the forward is flat in it, as under rounding with a straight-through formula",
    Fit.UNKNOWN: "the forward is too rough or too noisy there for a numerical derivative",
}


@dataclass(frozen=True)
class _Probe:
    direction: Tensor
    element: int | None = None  # If it moves only one.


def check_derivative(
    call: FrozenCall,
    paths: Collection[str],
    guessed: Collection[str] = (),
    is_brief: bool = False,
    only_elements: bool = False,
) -> Outcome:
    """Checks the gradients of `paths`. One that is `guessed` to be wanted may be missing."""
    if sum(math.prod(view.shape) for view in call.views.values()) > MOST_ELEMENTS:
        text = f"The derivative of {call.name} was checked only in its variants of at most"
        return Outcome([], [Unchecked("derivative", f"{text} {MOST_ELEMENTS:,} elements.")])
    paths = [path for path in call.grads if path in paths and not call.views[path].is_empty]
    if not paths:
        return Outcome()
    slopes, found = Slopes(call, _MOST_IF_BRIEF if is_brief else None), Outcome()
    gradients = slopes.point.gradients.values()
    given = [p for p in call.grads if any(x[p] is not None and x[p].any() for x in gradients)]  # type: ignore[union-attr]
    for path in paths[: _MOST_IF_BRIEF if is_brief else None]:
        if given and path in guessed and path not in given:
            found.unchecked.append(_gap(call, path, "its formula gives none"))
            continue
        probes = [
            x for x in _probes(slopes, path, is_brief) if x.element is not None or not only_elements
        ]
        results = [{x: slopes.along(x, path, y.direction) for x in slopes.dtypes} for y in probes]
        for root in slopes.dtypes:
            own = [(probe, *each[root]) for probe, each in zip(probes, results, strict=True)]
            if isinstance(outcome := _outcome(slopes, root, path, own), Finding):
                found.findings.append(outcome)
            elif outcome in _GAPS:
                found.unchecked.append(_gap(call, path, _GAPS[outcome]))
    if not (is_brief or found.findings):
        found.findings += _from_nothing(call, paths)
    return Outcome(rules.distinct(found.findings), list(dict.fromkeys(found.unchecked)))


def _gap(call: FrozenCall, path: str, why: str) -> Unchecked:
    text = f"The gradient of {call.name} for `{path}` was not checked: {why}."
    return Unchecked("derivative", text, subject=path)


def _probes(slopes: Slopes, path: str, is_brief: bool) -> Iterator[_Probe]:
    """Yields single elements, which have the least noise, and then directions that move all."""
    values, generator = slopes.argument(path), torch.Generator().manual_seed(0)
    sizes = values.abs().where(values != 0, _typical(values)).nan_to_num(0, 0)
    is_broken = torch.zeros_like(values, dtype=torch.bool)
    for gradients in slopes.point.gradients.values():
        is_broken |= False if (own := gradients[path]) is None else ~own.isfinite()
    # Where a result is not finite, its gradients need not be.
    is_defined = all(each.isfinite().all() for each in slopes.point.values.values())
    chosen = is_broken.nonzero().flatten().tolist()[: 2 * is_defined]
    drawn = torch.randint(len(values), (_ELEMENTS,), generator=generator, device="cpu").tolist()
    given = (each[path] for each in slopes.point.gradients.values())
    # Of a table, most rows have no gradient.
    steepest = [int(x.abs().nan_to_num(0, 0).argmax()) for x in given if x is not None][:1]
    others = [len(values) - 1, *steepest, 0, *drawn][: 2 if is_brief else _ELEMENTS]
    for element in dict.fromkeys([*chosen, *(each for each in others if not is_broken[each])]):
        if sizes[element]:
            yield _Probe(_alone(sizes, element, float(sizes[element])), element)
    for _ in range((1 if is_brief else _DIRECTIONS) * bool((sizes * ~is_broken).any())):
        yield _Probe(sizes * ~is_broken * signed_ones((len(values),), generator))


def _typical(values: Tensor) -> float:
    return float(values[values.isfinite() & (values != 0)].abs().mean().nan_to_num(1))


def _alone(like: Tensor, element: int, size: float) -> Tensor:
    direction = torch.zeros_like(like)
    direction[element] = size
    return direction


def _outcome(
    slopes: Slopes, root: str, path: str, results: list[tuple[_Probe, Fit, Slope | None]]
) -> Finding | Fit:
    verdicts = [verdict for _, verdict, _ in results]
    for probe, verdict, slope in results:
        if verdict is Fit.DIFFERS and slope:
            is_rounded = math.isfinite(slope.analytic) and _rounds(slopes, root, path)
            return Fit.FLAT if is_rounded else _wrong(slopes, root, path, probe, slope)
    if Fit.FLAT in verdicts:
        return Fit.FLAT
    of_all = [verdict for probe, verdict, _ in results if probe.element is None]
    return Fit.AGREES if Fit.AGREES in of_all else Fit.UNKNOWN


def _rounds(slopes: Slopes, root: str, path: str) -> bool:
    """Returns whether the forward may have stairs. What the formula then gives is a choice."""
    values, gradient = slopes.argument(path), slopes.point.gradients[root][path]
    if slopes.call.views[path].dtype.itemsize < 4 and gradient is not None and not gradient.any():
        return True  # Half precision has no step that is fine enough to see them.
    return any(
        slopes.has_stairs(root, path, _alone(values, probe.element, _typical(values)))
        for probe in _probes(slopes, path, is_brief=False)
        if probe.element is not None and slopes.stands_still(root, path, probe.direction)
    )


def _wrong(slopes: Slopes, root: str, path: str, probe: _Probe, slope: Slope) -> Finding:
    call, place, unit = slopes.call, f"Along a random direction in `{path}`", 1.0
    if probe.element is not None:
        view, unit = call.views[path], float(probe.direction[probe.element])
        element = torch.tensor(probe.element // (1 + view.dtype.is_complex), device="cpu")
        index = list(map(int, torch.unravel_index(element, view.shape))) if view.shape else ""
        place = f"For {path}{index}"
    what = f"a wrong gradient for `{path}`"
    if slopes.point.gradients[root][path] is None:
        what = f"no gradient for `{path}`, on which `{root}` depends"
    elif not math.isfinite(slope.analytic):
        what = f"a gradient of {'NaN' if math.isnan(slope.analytic) else 'inf'} for `{path}`"
    analytic, numerical, error = (x / unit for x in (slope.analytic, slope.numerical, slope.error))
    evidence = (
        f"{place}, with a random cotangent for `{root}`, the formula gives {analytic:.4g} and the "
        f"forward's numerical derivative {numerical:.4g}, give or take {error:.2g}."
    )
    headline = f"has a backward formula that gives {what}"
    return breach(call, rules.DERIVATIVE, argument_of(path), headline, _REMEDY, evidence)


def _from_nothing(call: FrozenCall, paths: Collection[str]) -> Iterator[Finding]:
    """A derivative is linear, so a cotangent of zeros has a gradient of zeros."""
    forward = Forward.of(call)
    gradients = forward.backward({path: torch.zeros_like(x) for path, x in forward.roots.items()})
    for path in paths:
        if (gradient := gradients[path]) is not None and flat(gradient).nan_to_num(0, 0, 0).any():
            headline = f"has a backward formula that gives a wrong gradient for `{path}`"
            evidence = "It is not zero where the incoming gradient is all zeros."
            yield breach(call, rules.DERIVATIVE, argument_of(path), headline, _REMEDY, evidence)

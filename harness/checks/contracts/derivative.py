"""Whether a backward formula is the derivative of its forward."""

import math
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError

from harness.capture.frozen_call import FrozenCall, argument_of
from harness.checks.contracts import rules
from harness.checks.contracts.rules import breach
from harness.checks.contracts.slopes import Fit, Slope, Slopes
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError, harness_code, users_code
from harness.model.unchecked import Unchecked
from harness.subjects.eager_op_call import Forward, signed_ones

MOST_ELEMENTS = 1 << 22  # In a call's arguments. Each step keeps them, and the results, in float64.
_DIRECTIONS, _ELEMENTS = 4, 8
_LARGEST_FOR_GRADCHECK = 100  # Elements. It makes two calls for each.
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
    call: FrozenCall, paths: Collection[str], guessed: Collection[str] = (), is_brief: bool = False
) -> Outcome:
    """Checks the gradients of `paths`. One that is `guessed` to be wanted may be missing."""
    if sum(math.prod(view.shape) for view in call.views.values()) > MOST_ELEMENTS:
        text = f"The derivative of {call.name} was checked only in its variants of at most"
        return Outcome([], [Unchecked("derivative", f"{text} {MOST_ELEMENTS:,} elements.")])
    slopes, found, is_exact = Slopes(call), Outcome(), True
    gradients = slopes.point.gradients.values()
    given = [p for p in call.grads if any(x[p] is not None and x[p].any() for x in gradients)]  # type: ignore[union-attr]
    paths = [path for path in call.grads if path in paths and not call.views[path].is_empty]
    for path in paths:
        if given and path in guessed and path not in given:
            found.unchecked.append(_gap(call, path, "its formula gives none"))
            is_exact = False
            continue
        probes = list(_probes(slopes, path, is_brief))
        results = [{x: slopes.along(x, path, y.direction) for x in slopes.dtypes} for y in probes]
        for root in slopes.dtypes:
            own = [(probe, *each[root]) for probe, each in zip(probes, results, strict=True)]
            is_exact &= all(
                verdict is Fit.AGREES and slope and slope.bend <= 1e-4 * slope.size
                for _, verdict, slope in own
            )
            if isinstance(outcome := _outcome(slopes, root, path, own), Finding):
                found.findings.append(outcome)
            elif outcome in _GAPS:
                found.unchecked.append(_gap(call, path, _GAPS[outcome]))
    if is_exact and not is_brief and len(paths) == len(call.grads):
        found.findings += _gradcheck(slopes)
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
    others = [len(values) - 1, 0, *drawn][: 1 if is_brief else _ELEMENTS]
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
            gradient, dtype = slopes.point.gradients[root][path], slopes.call.views[path].dtype
            if dtype.itemsize < 4 and gradient is not None and not gradient.any():
                return Fit.UNKNOWN  # The smallest step of half precision can span a `floor`.
            is_rounded = math.isfinite(slope.analytic) and _follows_stairs(slopes, root, path)
            return Fit.FLAT if is_rounded else _wrong(slopes, root, path, probe, slope)
    if Fit.FLAT in verdicts:
        return Fit.FLAT
    of_all = [verdict for probe, verdict, _ in results if probe.element is None]
    return Fit.AGREES if Fit.AGREES in of_all else Fit.UNKNOWN


def _follows_stairs(slopes: Slopes, root: str, path: str) -> bool:
    """Whether most elements are rounded, and the formula gives their trend.

    A quantiser that takes its scale from the data is not flat in the elements that set the scale.
    """
    values, numerical, analytic, stairs, tried = slopes.argument(path), 0.0, 0.0, 0, 0
    for probe in _probes(slopes, path, is_brief=False):
        if probe.element is not None:
            is_flat = slopes.along(root, path, probe.direction)[0] is Fit.FLAT
            wide = _alone(values, probe.element, _typical(values))
            tried += 1
            if is_flat and (slope := slopes.at(root, path, wide, 1.0)):
                numerical += slope.numerical * math.copysign(1, slope.analytic)
                analytic, stairs = analytic + abs(slope.analytic), stairs + 1
    return stairs > 0 and 3 * stairs >= tried and 0.6 * analytic < numerical < 1.6 * analytic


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


def _gradcheck(slopes: Slopes) -> Iterator[Finding]:
    """Compares the whole Jacobian, of a call that has proved smooth and precise in float64."""
    call, arguments = slopes.call, slopes.call.tensors()
    dtypes = {*slopes.dtypes.values(), *(arguments[path].dtype for path in call.grads)}
    sizes = map(len, slopes.point.values.values()), (arguments[x].numel() for x in call.grads)
    if dtypes - {torch.float64, torch.complex128} or max(map(sum, sizes)) > _LARGEST_FOR_GRADCHECK:
        return

    def function(*leaves: Tensor) -> tuple[Tensor, ...]:
        with harness_code():
            values = {path: x.clone() for path, x in zip(call.grads, leaves, strict=True)}
            roots = Forward.of(call, values=values).roots
            return tuple(roots[path] for path in slopes.dtypes)

    complaints = []
    for step in (1e-6, 1e-8):  # Either alone can fail a sound formula: for curvature, or rounding.
        leaves = [arguments[path].clone().requires_grad_() for path in call.grads]
        # It is a second opinion, and asks more of the formula than a backward pass does.
        with warnings.catch_warnings(), suppress(UserCodeError), users_code(), torch.enable_grad():
            warnings.simplefilter("ignore")
            try:
                options = {"nondet_tol": 1e-9, "check_undefined_grad": False}
                torch.autograd.gradcheck(function, leaves, eps=step, **options)  # type: ignore[arg-type]
                return
            except GradcheckError as error:
                complaints.append(str(error).partition("\n")[0].rstrip(","))
    if len(complaints) == 2:
        headline = f"has a backward formula that fails torch's gradcheck: {complaints[0]}"
        yield breach(call, rules.DERIVATIVE, "", headline, _REMEDY)

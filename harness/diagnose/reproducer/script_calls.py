"""The lines of a script that wrap the function and make a scenario's calls."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch

from harness.diagnose.reproducer.python_syntax import UnportableError
from harness.diagnose.reproducer.source import Source
from harness.engine.arguments import Arguments
from harness.engine.cell import Cell
from harness.engine.play import PlayError
from harness.engine.scenario import CALL_SEEDS, INPUT_SEEDS, MODULE_SEED, PROCESS_SEEDS, Scenario
from harness.engine.target import constructor_params, own_name

_START = """\
import datetime, os, subprocess, sys, tempfile
if len(sys.argv) == 1:
    store = os.path.join(tempfile.mkdtemp(), "store")
    ranks = [subprocess.Popen([sys.executable, __file__, str(r), store]) for r in range({size})]
    sys.exit(any([rank.wait() for rank in ranks]))
RANK = int(sys.argv[1]){select}
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
torch.distributed.init_process_group(
    {backend!r}, "file://" + sys.argv[2], datetime.timedelta(seconds=120), {size}, RANK
)"""


@dataclass
class ScriptCalls:
    lines: list[str] = field(default_factory=list)
    arguments: dict[str, str] = field(default_factory=dict)  # The last call's, as expressions.
    ends_in_sequence: bool = False  # Whether the script has a generator to resume.


def write_calls(
    cell: Cell, scenario: Scenario, source: Source, inputs_as_values: bool, keeps_earlier: bool
) -> ScriptCalls:
    calls = ScriptCalls(list(_wrapping(scenario, source)))

    def observer(arguments: Arguments) -> nullcontext[None]:
        step = scenario.steps[arguments.index]
        as_values = inputs_as_values or step.inputs.change is not None
        if keeps_earlier and arguments.index > 0:
            calls.lines.append("earlier = output")
        if as_values and cell.consensus.is_shared:
            raise UnportableError("a varied call's values differ by rank")
        calls.lines += (
            _values(arguments, source) if as_values else _made(arguments, cell, scenario, source)
        )
        calls.lines += _call(arguments, scenario)
        calls.arguments = {arguments.order[at]: f"args[{at}]" for at in range(len(arguments.args))}
        calls.arguments |= {name: f"kwargs[{name!r}]" for name in arguments.kwargs}
        calls.ends_in_sequence = step.place is not None and not as_values
        return nullcontext()

    # Values are written down as each call gets them, before it changes any.
    try:
        cell.play_eager(replace(scenario, cuda_graphs=False), observer=observer, records=False)
    except PlayError as stop:
        if isinstance(stop.error, UnportableError):
            raise stop.error from None
        if not cell.is_refused:
            raise
    return calls


def _wrapping(scenario: Scenario, source: Source) -> Iterator[str]:
    target = scenario.target
    name = source.name(target, own_name(target).replace("function", "fn"))
    if inspect.isclass(target):
        params = constructor_params(target, scenario.params)
        yield f"torch.manual_seed({MODULE_SEED})"
        yield _on_device(f"module = {source.call(name, [], params)}", scenario)
        name = "module"
    elif isinstance(target, torch.nn.Module) and scenario.device != "cpu":
        yield f"{name}.to({scenario.device!r})"
    yield f"function = wrap({name})"


def _values(arguments: Arguments, source: Source) -> Iterator[str]:
    if arguments.kwargs:
        yield f"kwargs = {source.expression(arguments.kwargs)}"
        return
    names = (
        source.name(value, name) if isinstance(value, torch.Tensor) else source.expression(value)
        for name, value in zip(arguments.order, arguments.args, strict=False)
    )
    yield f"args = [{', '.join(names)}]"


def _made(arguments: Arguments, cell: Cell, scenario: Scenario, source: Source) -> Iterator[str]:
    step = scenario.steps[arguments.index]
    inputs, text = step.inputs, "sequence.send(output)"
    if not step.place:
        kwargs = {
            k: x for k, x in inputs.kwargs.items() if k != "rank" or not cell.spec.passes_rank
        }
        factory = source.name(inputs.factory, "make_inputs")
        if cell.spec.passes_rank:
            factory = f"{source.name(functools.partial, 'partial')}({factory}, rank=RANK)"
        text = source.call(factory, inputs.args, kwargs)
    if step.place == 0:
        yield f"sequence = {text}"
        text = "next(sequence)"
    yield f"torch.manual_seed({INPUT_SEEDS + arguments.index}{_of_rank(scenario)})"
    name = "kwargs" if arguments.kwargs else "args"
    yield _on_device(f"{name} = [{text}]" if step.is_bare else f"{name} = {text}", scenario)


def _call(arguments: Arguments, scenario: Scenario) -> Iterator[str]:
    contexts = (
        [f"torch.autocast({scenario.device!r}, {scenario.autocast})"] if scenario.autocast else []
    )
    if scenario.no_backward:
        contexts.append("torch.no_grad()")
    call = f"output = function({'**kwargs' if arguments.kwargs else '*args'})"
    yield f"torch.manual_seed({CALL_SEEDS + arguments.index}{_of_rank(scenario)})"
    yield f"with {', '.join(contexts)}: {call}" if contexts else call


def _of_rank(scenario: Scenario) -> str:
    return f" + {PROCESS_SEEDS} * RANK" if scenario.consensus.is_shared else ""


def starting_ranks(scenario: Scenario) -> list[str]:
    """The statements with which a script runs itself once for each rank, if it has several."""
    if not scenario.consensus.is_shared:
        return []
    device = scenario.device
    select = "" if device == "cpu" else "\ntorch.cuda.set_device(RANK)"
    backend = "gloo" if device == "cpu" else "nccl"
    return [_START.format(size=scenario.consensus.size, backend=backend, select=select)]


def _on_device(statement: str, scenario: Scenario) -> str:
    device = scenario.device
    return statement if device == "cpu" else f"with torch.device({device!r}): {statement}"

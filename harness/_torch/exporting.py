"""What `torch.export` and AOTInductor offer only under private names."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from harness._torch.tensors import marked_dimensions


def is_traced(value: object) -> bool:
    return isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def dynamic_dimensions(tensor: torch.Tensor, only_marked: bool) -> dict[int, Any]:
    """Leaves it to torch which sizes stay symbolic. As in Dynamo, 0 and 1 are static."""
    dimensions = marked_dimensions(tensor) if only_marked else range(tensor.dim())
    return {each: Dim.AUTO for each in dimensions if tensor.shape[each] > 1}


def guards_of(program: ExportedProgram) -> Callable[[Sequence[torch.Tensor]], bool]:
    """A test of whether tensors have the sizes and strides that the program was traced for.

    A program checks only some of that itself, and a package none.
    """
    arguments = program.graph_signature.user_inputs
    nodes = (node for node in program.graph.nodes if node.op == "placeholder")
    fakes = [node.meta["val"] for node in nodes if node.name in arguments]
    mode = torch._guards.detect_fake_mode(fakes)
    shapes = mode.shape_env if mode else None
    code = shapes and shapes.produce_guards_expression(fakes, ignore_static=False)
    if not (shapes and code):
        return lambda _: True
    return lambda tensors: shapes.evaluate_guards_expression(code, tensors)


def launches_triton(program: ExportedProgram) -> bool:
    modules = (x for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule))
    names = (getattr(node.target, "__name__", "") for x in modules for node in x.graph.nodes)
    return any(name.startswith("triton_kernel_wrapper") for name in names)


def packaged(
    program: ExportedProgram, folder: str, shared: Mapping[str, torch.Tensor]
) -> Callable[..., Any]:
    """The loaded package. It works on the `shared` tensors, where it has kept their constants."""
    path = str(Path(folder, "model.pt2"))
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    model = torch._inductor.aoti_load_package(path)
    if kept := {name: shared[name] for name in model.get_constant_fqns() if name in shared}:
        model.load_constants(kept, check_full_update=False, user_managed=True)
    return model

"""Takes the launches of Triton kernels in a graph to another process."""

import importlib
import sys
from typing import Any

from torch.fx import Node

LAUNCH = "triton_kernel_wrapper_mutation"


def as_plain_launch(node: Node) -> None:
    """Has the node hold its kernel, of which it has only the index in a table of this process."""
    if getattr(node.target, "__name__", "") != LAUNCH or node.kwargs["tma_descriptor_metadata"]:
        return
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

    given: Any = node.kwargs
    kernel: Any = table.get_kernel(given["kernel_idx"])
    constants = dict(table.get_constant_args(given["constant_args_idx"]))
    configs = [dict(each.kwargs) for each in getattr(kernel, "configs", ())]

    def launch(grids: Any, arguments: dict[str, object]) -> None:
        def grid(meta: Any) -> Any:
            for config, each in zip(configs, grids):  # noqa: B905
                if all(meta[name] == value for name, value in config.items()):
                    return each
            return grids[0]

        kernel[grid if len(grids) > 1 else grids[0]](**arguments, **constants)

    launch.__name__ = launch.__qualname__ = f"launch_{node.name}_{given['constant_args_idx']}"
    node.target, node.args, node.kwargs = launch, (given["grid"], given["kwargs"]), {}


def reduce_kernel(value: Any) -> tuple[Any, ...] | None:
    """Pickles a kernel as its Python function, without the builds and locks that it holds."""
    if not (triton := sys.modules.get("triton")):
        return None
    if isinstance(value, triton.JITFunction):
        annotations = {each.name: each.annotation for each in value.params if each.annotation}
        return _jit, (value.fn, annotations, value.do_not_specialize)
    if isinstance(value, triton.runtime.Autotuner):
        options = {"reset_to_zero": value.reset_to_zero, "restore_value": value.restore_value}
        return _autotune, (value.fn, value.configs, value.keys, options)
    return None


def _jit(function: Any, annotations: dict[str, str], do_not_specialize: Any) -> Any:
    function.__annotations__ = annotations  # A function is sent without them.
    return importlib.import_module("triton").jit(function, do_not_specialize=do_not_specialize)


def _autotune(kernel: Any, configs: Any, keys: Any, options: dict[str, Any]) -> Any:
    return importlib.import_module("triton").autotune(configs, keys, **options)(kernel)

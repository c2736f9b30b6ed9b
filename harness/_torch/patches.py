"""Every attribute of another package that the harness replaces. Each is put back afterwards.

Without a required one, no cell can be judged. Without another, only what it serves is lost. The
savings are shares of the benchmark's CPU time, from `./nox -s bench -- savings`.
"""

import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from typing import Any
from unittest import mock

from harness.model.moved_names import UnsupportedTorchError

_REQUIRED, _OPTIONAL = True, False
_DYNAMO, _COMPILE_FX = "torch._dynamo", "torch._inductor.compile_fx:"
_OBSERVER = "torch.fx.passes.graph_transform_observer:GraphTransformObserver."
_INTERPRETER, _DUMP = "triton.runtime.interpreter:", "skips a dump of settings"
_PATTERNS, _NAMES_IT = "torch._inductor.pattern_matcher:", "names the pattern that fires"

_STANDALONE = "torch._inductor.standalone_compile:"
_AOTI = "torch.export.pt2_archive._package:AOTICompiledModel."
_SETTINGS = "torch.utils._config_module:ConfigModule."
_FX_CACHE = "torch._inductor.codecache:FxGraphCache."
_AOT_CACHE = "torch._functorch._aot_autograd.autograd_cache:"


class Patch(Enum):
    # Seeing graphs and passes.
    LOG_LEVEL = "logging:Logger.isEnabledFor", _REQUIRED, "turns a graph log on, unseen"
    LOG_RECORD = "logging:Logger.handle", _REQUIRED, "reads that log"
    PRINT = "torch.fx:GraphModule.print_readable", _REQUIRED, "sees the graph behind a record"
    COMPILE_GRAPH = f"{_COMPILE_FX}_compile_fx_inner", _REQUIRED, "sees each graph; replays it"
    POST_GRAD = f"{_COMPILE_FX}_recursive_post_grad_passes", _REQUIRED, "stops for a replay"
    PRE_GRAD = f"{_COMPILE_FX}_recursive_pre_grad_passes", _REQUIRED, "sees what Inductor is given"
    OLD_PRE_GRAD = f"{_COMPILE_FX}pre_grad_passes", _REQUIRED, "sees that pass on older versions"
    GRAPH_PASS = f"{_OBSERVER}apply_graph_pass", _REQUIRED, "sees or skips a pass"
    MODULE_PASS = f"{_OBSERVER}apply_gm_pass", _REQUIRED, "sees or skips a pass"
    PATTERNS = (
        "torch._inductor.pattern_matcher:PatternMatcherPass.apply",
        _OPTIONAL,
        "sees or skips the patterns that torch applies past its observer",
    )
    BACKEND = f"{_DYNAMO}.output_graph:OutputGraph.call_user_compiler", _REQUIRED, "sees a rewrite"
    AOT = f"{_DYNAMO}.backends.common:aot_module_simplified", _REQUIRED, "sees what AOT is given"
    RECOMPILE = (
        f"{_DYNAMO}.convert_frame:get_and_maybe_log_recompilation_reasons",
        _REQUIRED,
        "learns why a case is compiled again",
    )
    MATCHER = (
        "torch._inductor.pattern_matcher:should_compute_mutation_region_ids",
        _OPTIONAL,
        "finds the patterns of a pass, to say why they miss",
    )
    HANDLER = f"{_PATTERNS}GraphPatternEntry.apply", _OPTIONAL, _NAMES_IT
    LOWERING = f"{_PATTERNS}LoweringPatternEntry.apply", _OPTIONAL, _NAMES_IT
    REPLACEMENT = f"{_PATTERNS}ReplacementPatternEntry.apply", _OPTIONAL, _NAMES_IT
    GRAPH_CODE = "torch.fx:Graph._codegen", _REQUIRED, "prints a joint graph as any other"
    SETTING = "torch.utils._config_module:_ConfigEntry.env_value_force", _REQUIRED, "stops caching"
    READ = f"{_SETTINGS}__getattr__", _OPTIONAL, "sees whether a compile depends on v1 or v2"
    READ_ALL = f"{_SETTINGS}_get_dict", _OPTIONAL, "sees that of a copy of the settings"
    BISECTOR = "torch._inductor.compiler_bisector:BACKENDS", _REQUIRED, "bisects lowerings alone"
    CUDA_GRAPH = "torch.cuda:CUDAGraph.replay", _REQUIRED, "sees that a CUDA graph was recorded"
    # Watching a program.
    FRAME = f"{_DYNAMO}.convert_frame:_compile", _REQUIRED, "sees each frame that is compiled"
    GUARDS = f"{_DYNAMO}.guards:CheckFunctionManager.__init__", _REQUIRED, "keeps dropped guards"
    AOT_COMPILE = f"{_DYNAMO}.aot_compile:aot_compile_fullgraph", _OPTIONAL, "sees such a compile"
    AOT_FUNCTION = (
        f"{_DYNAMO}.aot_compile:AOTCompiledFunction.__post_init__",
        _OPTIONAL,
        "sees a compiled function that is loaded",
    )
    PRECOMPILED = f"{_DYNAMO}.package:CompilePackage.install", _OPTIONAL, "sees a package loaded"
    STANDALONE = f"{_STANDALONE}standalone_compile", _OPTIONAL, "sees a compile without Dynamo"
    INDUCTOR_CALL = (
        "torch._inductor.output_code:CompiledFxGraph.__call__",
        _REQUIRED,
        "sees all other code of Inductor's run",
    )
    AOTI_LOAD = f"{_AOTI}__init__", _REQUIRED, "lists an AOTInductor package"
    AOTI_FILE = "torch.export.pt2_archive._package:_load_aoti", _OPTIONAL, "reads its sizes"
    AOTI_CALL = f"{_AOTI}__call__", _REQUIRED, "counts its calls"
    CUDA_CAPTURE = "torch.cuda:CUDAGraph.capture_begin", _REQUIRED, "sees that a call only captures"
    REWIND = "torch.random:set_rng_state", _REQUIRED, "keeps a new trace off the generator"
    REWIND_GPU = "torch.cuda:set_rng_state", _REQUIRED, "does so on a GPU"
    REWIND_PYTHON = "random:setstate", _REQUIRED, "does so for Python's"
    # Caches.
    FX_FOLDER = f"{_FX_CACHE}_get_tmp_dir", _REQUIRED, "gives a cell a cache of its own"
    AOT_FOLDER = f"{_AOT_CACHE}AOTAutogradCache._get_tmp_dir", _REQUIRED, "does so for AOTAutograd"
    FX_KEY = f"{_FX_CACHE}prepare_key", _REQUIRED, "learns why a graph is not cached"
    FX_LOOKUP = f"{_FX_CACHE}load_with_key", _REQUIRED, "sees a hit or a miss"
    AOT_KEY = f"{_AOT_CACHE}autograd_cache_key", _REQUIRED, "learns why a graph is traced again"
    # Seeing ops.
    OVERLOAD = "torch._ops:OpOverload.__call__", _REQUIRED, "sees the calls of custom ops"
    PACKET = "torch._ops:OpOverloadPacket.__call__", _REQUIRED, "sees the calls of custom ops"
    NODE = "torch.autograd.function:BackwardCFunction.__init__", _REQUIRED, "sees Functions"
    # Triton on the CPU.
    LAUNCH = "triton:JITFunction.run", _REQUIRED, "launches under the interpreter"
    DEVICE_CALL = "triton:JITFunction.__call__", _REQUIRED, "lets a kernel call another"
    VALUE = f"{_INTERPRETER}TensorHandle.__init__", _REQUIRED, "notes dtypes that it gets wrong"
    STORE = f"{_INTERPRETER}InterpreterBuilder.create_masked_store", _REQUIRED, "guards stores"
    LOAD = f"{_INTERPRETER}InterpreterBuilder.create_masked_load", _REQUIRED, "guards loads"
    ATOMIC = f"{_INTERPRETER}InterpreterBuilder.create_atomic_rmw", _REQUIRED, "guards atomics"
    POINTER = f"{_INTERPRETER}InterpreterBuilder.create_int_to_ptr", _REQUIRED, "sees a raw pointer"
    SCALAR = f"{_INTERPRETER}_implicit_cvt", _OPTIONAL, "passes a float as a GPU would"
    AUTOTUNE = "triton.runtime:Autotuner._bench", _OPTIONAL, "takes the first config"
    HAS_TRITON = "torch.utils._triton:has_triton", _REQUIRED, "lets Dynamo trace kernels"
    DRIVER = "triton.runtime.driver:DriverConfig.active", _REQUIRED, "gives a target with no GPU"
    # Memory, fuzzing and workers.
    SHAPES = "torch.fx.experimental.symbolic_shapes:ShapeEnv.__init__", _OPTIONAL, "frees sizes"
    CONSTANTS = (
        "hypothesis.internal.conjecture.providers:_get_local_constants",
        _OPTIONAL,
        "draws the same programs whichever modules are loaded",
    )
    RESTARTS = "xdist.dsession:DSession._max_worker_restart", _OPTIONAL, "lets every cell die"
    # Only for speed. Together they save 14%.
    GUARD_PROFILE = f"{_DYNAMO}.guards:profile_guard_manager", _OPTIONAL, "skips timing the guards"
    PHILOX = "torch._decomp.decompositions_for_rng:PhiloxState.reset", _OPTIONAL, "skips idle fakes"
    DYNAMO_DUMP = f"{_DYNAMO}.utils:_get_dynamo_config_for_logging", _OPTIONAL, _DUMP
    INDUCTOR_DUMP = f"{_DYNAMO}.utils:_scrubbed_inductor_config_for_logging", _OPTIONAL, _DUMP
    COMPILER_DUMP = f"{_DYNAMO}.utils:_compiler_config_for_logging", _OPTIONAL, _DUMP
    FUNCTORCH_DUMP = f"{_DYNAMO}.utils:_functorch_config_for_logging", _OPTIONAL, _DUMP

    def __init__(self, target: str, is_required: bool, purpose: str) -> None:
        self.module, _, path = target.partition(":")
        self.owner_name, _, self.attribute = path.rpartition(".")
        self.is_required, self.purpose = is_required, purpose

    @property
    def owner(self) -> Any:
        """The module or class that has the attribute; None if it has moved."""
        try:
            return pkgutil.resolve_name(f"{self.module}:{self.owner_name}")
        except (ImportError, AttributeError):
            return None

    @property
    def original(self) -> Any:
        return getattr(self.owner, self.attribute, None)

    def replace(self, value: object, on: object = None) -> AbstractContextManager[object]:
        """Replaces the attribute of the owner, or only `on` one of its instances."""
        owner = self.owner if on is None else on
        # Only older versions of Triton lack DRIVER in the class, and have it in the instance.
        if owner is not None and (self is Patch.DRIVER or hasattr(owner, self.attribute)):
            return mock.patch.object(owner, self.attribute, value, create=True)
        if self.is_required:
            path = ".".join(filter(None, [self.module, self.owner_name, self.attribute]))
            raise UnsupportedTorchError(f"{path} (with which the harness {self.purpose})")
        return nullcontext()

    def wrap(self, around: Callable[..., Any]) -> AbstractContextManager[object]:
        """Calls `around` in the place of the function, with the function and its arguments."""
        original = self.original
        return self.replace(lambda *args, **kwargs: around(original, *args, **kwargs))

"""The baseline: each program in 16 modes, checked as torch's own tests do it, in one process.

With the name of a model, it runs that in the place of the small programs.
"""

import itertools
import sys

import torch
from models import MODELS
from programs import PROGRAMS
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config
from torch.testing._internal.logging_utils import logs_to_string

LOG_OF = {
    "aot_eager": ("torch._functorch._aot_autograd.graph_capture", "aot_graphs"),
    "inductor": ("torch._inductor.compile_fx", "post_grad_graphs"),
}
JOINT_LOG = "torch._functorch._aot_autograd.graph_compile", "aot_graphs"
functorch_config.enable_autograd_cache = inductor_config.fx_graph_cache = False

programs = [(MODELS[name][0](), MODELS[name][1]) for name in sys.argv[1:]] or PROGRAMS
cells = itertools.product(programs, LOG_OF, (False, True), (False, True), (False, True))
for (function, inputs), backend, dynamic, v2, inference in cells:
    torch.compiler.reset()
    inductor_config.enable_auto_functionalized_v2 = v2
    is_training = (
        isinstance(function, torch.nn.Module) and next(function.parameters()).requires_grad
    )
    is_joint = backend == "aot_eager" and is_training and not inference
    log, capturing = logs_to_string(*JOINT_LOG if is_joint else LOG_OF[backend])
    compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
    outcomes = []
    with torch.inference_mode(inference), capturing():
        for each in (compiled, function):
            torch.manual_seed(0)
            arguments = inputs()
            outcomes.append((each(*arguments), arguments))
    torch.testing.assert_close(*outcomes)
    assert "def forward" in log.getvalue()

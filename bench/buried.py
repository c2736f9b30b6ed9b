"""Twenty bugs of the catalogue, each in the middle of a 12-layer model, and three tools on them.

    python bench/buried.py [harness | minifier | bisector] [NAME ...]

It prints a line for each bug. Each tool gets a process of its own, and two minutes for its search.
"""

import ast
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

sys.path.insert(0, str(Path(__file__).parents[1] / "cases" / "known_bugs"))
LAYERS, WIDTH, SECONDS = 12, 32, 120
STATIC, DYNAMIC = "inductor-static-v2-default", "inductor-dynamic-v2-default"
# With True, the bug's operands are computed from the model's, and only the model's result is seen.
BUGS = {
    "numpy_fix_rounds": (STATIC, False),
    "size_not_rounded": (DYNAMIC, False),
    "fill_through_expand": (STATIC, False),
    "overlapping_slices": ("inductor-static-v1-default", False),
    "write_through_unfold": (STATIC, False),
    "unfold_gradient": (STATIC, False),
    "strides_lost_after_mutation": (STATIC, False),
    "nearest_resamples_same_size": (STATIC, True),
    "multilabel_margin_padding": (STATIC, True),
    "elu_gradient_drops_nan": (STATIC, False),
    "attention_permuted_key": (STATIC, True),
    "index_put_result_overwritten": (STATIC, False),
    "times_zero_drops_nan": (STATIC, False),
    "snapshot_clone_dropped": (STATIC, False),
    "row_buffer_shared": (STATIC, False),
    "acosh_overflows": (STATIC, False),
    "plane_of_input_mutated": (DYNAMIC, False),
    "float_floor_division": (STATIC, False),
    "roll_reads_own_target": (STATIC, False),
    "ldexp_dtype": (STATIC, False),
}


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.qkv, self.out = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        query, key, value = self.qkv(self.norm(hidden)).unsqueeze(1).chunk(3, -1)
        mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value)
        return hidden + self.out(torch.nn.functional.gelu(mixed.squeeze(1)))


class Model(torch.nn.Module):
    def __init__(self, bug, is_inside):
        super().__init__()
        self.embed = torch.nn.Embedding(1000, WIDTH)
        self.layers = torch.nn.ModuleList(Layer() for _ in range(LAYERS))
        self.bug, self.is_inside = bug, is_inside
        self.requires_grad_(False)

    def forward(self, tokens, *args):
        hidden = self.embed(tokens)
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden)
            if index == LAYERS // 2 - 1:
                hidden, result = self.with_bug(hidden, args)
        return hidden if self.is_inside else (hidden, result)

    def with_bug(self, hidden, args):
        if self.is_inside:
            gain = 1 + hidden.mean().tanh() / 8
            args = [each * gain if each.is_floating_point() else each for each in args]
        result = self.bug(*args)
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                hidden = hidden + each.detach().float().nan_to_num(3, 4, 5).sin().sum().sin()
        return hidden, result


def buried(name):
    """Returns the model, its inputs factory and its mode."""
    case = importlib.import_module(name).__harness_cases__[0]
    mode, is_inside = BUGS.get(name) or (os.environ.get("MODE", STATIC), False)
    torch.manual_seed(0)

    def inputs():
        return torch.randint(1000, (2, 7)), *case.specs[0].inputs[0].make()[0]

    return Model(case.target, is_inside), inputs, mode


def ops_in(script):
    tree = ast.parse(script)
    function = next(x for x in tree.body if getattr(x, "name", "") == "fn")
    kinds = ast.Call | ast.BinOp | ast.AugAssign | ast.Subscript | ast.Compare
    return sum(isinstance(each, kinds) for each in ast.walk(function))


def with_harness(name):
    from harness import check

    model, inputs, mode = buried(name)
    report = check(model, inputs, modes=mode)
    blame = next((each.blame for each in report.failures if each.blame), None)
    print(report, file=sys.stderr)
    if not (blame and blame.minimal):
        return {"stage": blame and blame.stage}
    script = Path(blame.minimal).read_text()
    sizes = {"ops": ops_in(script), "lines": len(script.splitlines())}
    return {"stage": blame.stage, "culprit": blame.culprit, "known": blame.looks_like, **sizes}


def results(function, inputs):
    """What a person would compare: results, arguments and gradients."""
    torch.manual_seed(0)
    args = inputs()
    output = function(*args)
    if roots := [x for x in tree_leaves(output) if getattr(x, "requires_grad", False)]:
        torch.autograd.backward(roots, [torch.rand_like(each) for each in roots])
    grads = [each.grad for each in args if getattr(each, "is_leaf", False)]
    return tree_map_only(torch.Tensor, torch.detach, [output, args, grads])


def compiled(model, mode, **options):
    torch.compiler.reset()
    torch._inductor.config.enable_auto_functionalized_v2 = "v1" not in mode
    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    return torch.compile(model, dynamic="dynamic" in mode, **options)


def with_bisector(name):
    from torch._inductor.compiler_bisector import CompilerBisector

    model, inputs, mode = buried(name)
    expected = results(model, inputs)

    def is_right():
        try:
            actual = results(compiled(model, mode), inputs)
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
        except Exception:
            return False
        return True

    found = CompilerBisector.do_bisect(is_right)
    return {"stage": found and f"{found.backend} {found.subsystem or ''}".strip()}


def with_minifier(name):
    model, inputs, mode = buried(name)
    config = torch._dynamo.config
    config.repro_level, config.debug_dir_root = 4, str(Path.cwd())
    for config.repro_after in ("aot", "dynamo"):  # As its manual advises.
        try:
            results(compiled(model, mode), inputs)
        except Exception as error:
            print(error, file=sys.stderr)
            config.repro_level = 4 if "Accuracy" in repr(error) else 2
        if any(Path.cwd().rglob("minifier_launcher.py")):
            break
    for launcher in Path.cwd().rglob("minifier_launcher.py"):
        subprocess.run([sys.executable, launcher], stdout=sys.stderr)
    for script in Path.cwd().rglob("repro.py"):
        text = script.read_text()
        done = subprocess.run([sys.executable, script], capture_output=True, text=True)
        if done.returncode and (config.repro_level == 2 or "AccuracyError" in done.stderr):
            forward = re.search(r"def forward.*?return", text, re.DOTALL)[0]
            ops = len(re.findall(r"(?m)^ +\w+ = .*[-+*/@(\[]", forward))
            return {"ops": ops, "lines": len(text.splitlines())}
    return {"noticed": any(Path.cwd().rglob("minifier_launcher.py"))}


def measure(tool, name):
    start, limit = time.monotonic(), SECONDS * (5 if tool == "harness" else 1)
    command = [sys.executable, Path(__file__).absolute(), "--one", tool, name]
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "stdout": subprocess.PIPE, "start_new_session": True}
        with subprocess.Popen(command, text=True, **options) as process:
            try:
                said = "".join(re.findall(r"(?m)^\{.*", process.communicate(timeout=limit)[0]))
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, 9)
                said = "out of time"
    print(f"{tool} {name} {time.monotonic() - start:.0f} s: {said or 'it raised'}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(globals()[f"with_{sys.argv[2]}"](sys.argv[3])))
    else:
        for tool in sys.argv[1:2] or ["harness", "minifier", "bisector"]:
            for each in sys.argv[2:] or BUGS:
                measure(tool, each)

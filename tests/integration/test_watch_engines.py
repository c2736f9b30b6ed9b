"""A watch sees the ways in which engines compile and call, and says what it has not seen."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from watching import assert_clean, failures, gaps, kinds, text, watcher

from harness import op
from harness._torch.triton.interpreter import interpreting_triton

ENGINE = str(Path(__file__).parents[1] / "small_engine.py")
needs_aot = pytest.mark.skipif(
    not hasattr(torch.compiler, "load_compiled_function"), reason="This torch has no aot_compile."
)


@pytest.fixture
def watch(tmp_path):
    return watcher(tmp_path)


def run_engine(folder, *words, is_watched=True):
    watching = [
        "-m",
        "harness",
        "watch",
        "--no-blame",
        "--require=Model.forward",
        "--report=r.json",
    ]
    command = [sys.executable, *watching * is_watched, ENGINE, str(folder), *words]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@needs_aot
@pytest.mark.slow
def test_an_engine_is_checked_in_prefill_and_decode_on_each_path(tmp_path):
    plain = run_engine(tmp_path, "aot", is_watched=False)
    loaded = run_engine(tmp_path, "aot")
    assert "loaded" in loaded.stderr
    for done in (loaded, run_engine(tmp_path)):
        assert (done.returncode, done.stdout) == (0, plain.stdout), done.stderr
        assert "with tokens of [1], [5], [16]" in done.stderr
        assert done.stderr.endswith("did what eager does, in Model.forward.\n")


@needs_aot
@pytest.mark.slow
def test_its_pass_is_caught_in_its_layer_when_compiled_and_when_loaded(tmp_path):
    for start in range(2):
        done = run_engine(tmp_path, "aot", "fault")
        assert done.returncode == 1 and ("loaded\n" in done.stderr) == start, done.stderr
        (cell,) = json.loads((tmp_path / "r.json").read_text())["cells"]
        assert cell["failures"][0]["blame"]["module"] == "layers.1.norm"


def sine(x):
    return x.sin() + 1


def to_cosine(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.cos.default


class ToCosine(torch._inductor.custom_graph_pass.CustomGraphPass):
    def __call__(self, graph):
        to_cosine(graph)

    def uuid(self):
        return "to cosine"


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_standalone_compile_is_checked_and_so_is_its_loaded_artifact(watch, tmp_path, is_wrong):
    x, file = torch.zeros(4), str(tmp_path / "artifact")
    options = {"config_patches": {"post_grad_custom_post_pass": ToCosine() if is_wrong else None}}
    with watch() as compiled:
        artifact = torch._inductor.standalone_compile(
            make_fx(lambda x: (sine(x),))(x),
            [x],
            dynamic_shapes="from_example_inputs",
            options=options,
        )
        artifact(x)
        artifact.save(path=file)
    with watch() as loaded:
        torch._inductor.CompiledArtifact.load(path=file)(x)
    for run in (compiled, loaded):
        assert kinds(run) == ["output"] * is_wrong, text(run)
        assert [run.summary()[key] for key in ("graphs", "calls_checked")] == [1, 1]
    assert (gaps(compiled), gaps(loaded)) == ([], ["loaded"])


def test_loaded_code_that_holds_no_graph_is_counted_and_listed(watch):
    x = torch.zeros(4, requires_grad=True)
    unseen = torch._inductor.compile(make_fx(lambda x: (x.sin(),))(x), [x])
    with watch() as run:
        unseen(x), unseen(x), torch.compile(sine, backend="eager")(x)
    assert gaps(run) == ["unseen"] and "size unknown" not in text(run)
    assert "2 graphs: 1 checked, 1 not. 3 calls" in text(run)
    assert text(run).splitlines()[-1].startswith("Not checked: a graph of Inductor's")


@pytest.mark.parametrize("is_wrong", [False, True])
def test_pieces_that_a_backend_compiles_in_the_call_run_compiled(watch, is_wrong):
    def piece(graph, examples):
        return lambda x: [each + is_wrong for each in graph(x)]

    def piecewise(graph, examples):
        return torch.compile(lambda x: graph(x), backend=piece)

    def late(graph, examples):
        compiled = piecewise(graph, examples)
        return lambda x: compiled(x)

    with watch() as run:
        assert torch.compile(sine, backend=late)(torch.zeros(1)) == 1 + is_wrong
    assert {*kinds(run)} == ({"output"} if is_wrong else set()), text(run)


@torch.compiler.nested_compile_region
def region(x, weight):
    return (x @ weight).sin()


@pytest.mark.parametrize("factor", [1, 1.1])
def test_the_gradients_of_nested_regions(watch, factor):
    def backend(graph, examples):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, examples)
        return lambda *args: compiled(*(x * factor + (x - x * factor).detach() for x in args))

    weight = torch.randn(8, 8, requires_grad=True)
    with watch() as run:
        twice = torch.compile(lambda x: region(region(x, weight), weight), backend=backend)
        twice(torch.randn(4, 8)).sum().backward()
    assert kinds(run) == ["gradient"] * (factor != 1) and not gaps(run), text(run)
    assert run.summary()["backward_passes_checked"] == 1


def test_a_package_is_counted_and_listed(watch, monkeypatch):
    from torch.export.pt2_archive._package import AOTICompiledModel

    monkeypatch.setattr(AOTICompiledModel, "__call__", lambda self, x: x)
    with watch() as run:
        package = AOTICompiledModel(None)
        assert [package(1), package(2)] == [1, 2]
    assert gaps(run) == ["unseen"] and run.failed and run.summary()["calls"] == 2


@pytest.fixture
def cuda_graph(monkeypatch):
    """One on which no kernel is captured, since there may be no GPU."""
    for name in ("capture_begin", "replay"):
        monkeypatch.setattr(torch.cuda.CUDAGraph, name, lambda self: None)
    return torch.cuda.CUDAGraph


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_call_that_captures_is_not_judged_and_a_replay_is_listed(watch, cuda_graph, is_wrong):
    def backend(graph, examples):
        calls = []

        def call(x):
            calls.append(x)
            if len(calls) > 4:
                return [each + is_wrong for each in graph(x)]
            cuda_graph.capture_begin(None)
            return [torch.full_like(x, torch.nan)]

        return call

    with watch() as run:
        compiled = torch.compile(sine, backend=backend)
        for _ in range(5):
            compiled(torch.ones(2))
        cuda_graph.replay(None)
    assert kinds(run) == ["output"] * is_wrong and run.summary()["calls_checked"] == 1
    assert gaps(run) == ["unseen"] and "replays of CUDA graphs" in text(run)


def without_guards(function, backend="aot_eager"):
    drop = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(function, backend=backend, options=drop)
    torch._dynamo.mark_dynamic(warm_up := torch.randn(8, 4), 0)
    compiled(warm_up)
    return compiled


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda x: x * 2 + 1, ""),
        (lambda x: x.sum(0) if len(x) > 4 else x.mean(0) * len(x), ""),
        (lambda x: x * 3 if x.shape[0] == 1 else x * 2, "drops a guard that would have refused"),
        (lambda x: x * 2 if len(x) > 4 else x * 3, "drops a guard that would have refused"),
        (lambda x: (x * 2, "prefill" if len(x) > 1 else "decode"), "other Python values"),
    ],
    ids=["size 1", "equal branch", "branch on 1", "branch", "Python's result"],
)
def test_a_dropped_guard_on_sizes_is_judged_by_values(watch, function, said):
    with watch() as run:
        compiled = without_guards(function)
        frames = dict(torch._dynamo.utils.counters["stats"])
        for _ in range(5):
            compiled(torch.randn(1, 4))
        assert frames == torch._dynamo.utils.counters["stats"]
    if said:
        assert said in text(run), text(run)
        assert {each.blame.stage for each in failures(run)} == {"guards"}
    else:
        assert_clean(run)
        assert run.summary()["calls_checked"] == 4


def test_such_a_guard_stays_a_finding_if_its_call_cannot_be_checked(watch):
    with watch(memory=1) as run:
        without_guards(lambda x: x[:, :1].expand(-1, 1 << 18) * 2)(torch.randn(1, 4))
    assert kinds(run) == ["output"] and "not compared with eager, since it needs" in text(run)


def test_a_guard_that_did_no_harm_hides_no_other(watch):
    model = types.SimpleNamespace(scale=2)
    drop = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    with watch() as run:
        compiled = torch.compile(lambda x, m: x * m.scale, backend="eager", options=drop)
        for size, model.scale in [(8, 2), *[(1, 2)] * 4, (1, 3)]:
            compiled(torch.ones(size), model)
    assert kinds(run) == ["output"] and "call 6 of its graph" in text(run)


class Weight(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


def test_guards_are_evaluated_for_a_graph_with_a_subclass_in_it(watch):
    weight = Weight(torch.randn(4, 4), requires_grad=False)
    with watch() as run:
        without_guards(lambda x: x @ weight * (3 if len(x) == 1 else 2))(torch.randn(1, 4))
    assert failures(run) and not gaps(run), text(run)


def test_results_have_the_users_names(watch):
    def head(x):
        logits = x * 2
        x = x + 1
        return {"loss": logits.sum(), "more": (logits, x, x.sin())}

    def wrong(graph, examples):
        return lambda x: [each + 1 for each in graph(x)]

    with watch() as run:
        torch.compile(head, backend=wrong)(torch.ones(2))
    subjects = {each.subject for each in failures(run)[0].findings}
    assert subjects == {"loss", "logits", "new x", "output[3]"}
    assert "`logits` of the graph comes from" in text(run)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_kernel_that_cannot_run_again_may_get_another_layout_or_precision(watch, is_wrong):
    calls = []

    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def counted(x):
        calls.append(x.dtype)
        return x * 2

    def widens(graph, examples):
        return lambda x: [
            each.bfloat16() for each in graph(x.float().t().contiguous().t() + is_wrong)
        ]

    with watch() as run:
        torch.compile(lambda x: counted(x * 1.1), backend=widens)(torch.randn(8, 8).bfloat16())
    assert calls == [torch.float32] and ("output" in kinds(run)) == is_wrong, text(run)
    assert "another layout or precision" in text(run)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 2])
def test_random_values_that_pass_through_a_triton_kernel(watch, factor):
    triton = pytest.importorskip("triton")
    import triton.language as tl

    @triton.jit
    def twice(x, y, N: tl.constexpr):
        at = tl.arange(0, N)
        tl.store(y + at, tl.load(x + at) * 2)

    def step(x):
        y = torch.empty((64,))
        twice[(1,)](torch.nn.functional.dropout(x, 0.5), y, N=64)
        return y

    def own_numbers(graph, examples):
        is_eagers = torch._inductor.config.fallback_random
        return lambda x: (is_eagers or torch.rand(1), graph(x * factor))[1]

    with watch() as run, interpreting_triton("cpu"):
        torch.compile(step, backend=own_numbers, fullgraph=True)(torch.ones(64))
    assert kinds(run) == ["output"] * (factor != 1) and "checked once" in text(run), text(run)

"""A server with vLLM's habits: `python small_engine.py FOLDER [aot] [fault]`.

It has a process group, keeps its cache and its metadata in a global that only its kernel reaches,
warms up on dummy data, traces once and drops all guards. With `aot` it saves its compile in
FOLDER, and loads that at its next start.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch._inductor.custom_graph_pass import CustomGraphPass

WIDTH, LAYERS = 32, 3
CONTEXT = {"position": None, "cache": torch.zeros(LAYERS, 64, WIDTH), "calls": 0}


@torch.library.custom_op("engine::attention", mutates_args=["out"])
def attention(query: torch.Tensor, out: torch.Tensor, layer: int) -> None:
    CONTEXT["calls"] += 1
    if (start := CONTEXT["position"]) is None:
        return
    cache = CONTEXT["cache"][layer, : start + len(query)]
    cache[start:] = query
    out.copy_((query @ cache.T).softmax(-1) @ cache)


class Layer(torch.nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.norm = index, torch.nn.RMSNorm(WIDTH, 1e-6)
        self.qkv, self.out = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

    def forward(self, hidden):
        query = self.qkv(self.norm(hidden))
        attention(query, mixed := torch.empty_like(query), self.index)
        return hidden + self.out(mixed)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(50, WIDTH)
        self.layers = torch.nn.ModuleList(map(Layer, range(LAYERS)))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden


class ScaleOneNorm(CustomGraphPass):
    def __call__(self, graph):
        root = graph.find_nodes(op="call_function", target=torch.ops.aten.rsqrt.default)[1]
        with graph.inserting_before(root):
            scaled = graph.call_function(torch.ops.aten.mul.Tensor, (root.args[0], 1.1))
        scaled.meta.update(root.args[0].meta)
        root.update_arg(0, scaled)

    def uuid(self):
        return "scale one norm"


def prepare(model, dummy, file, words):
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    if "fault" in words:
        options["post_grad_custom_post_pass"] = ScaleOneNorm()
    if "aot" not in words:
        return torch.compile(Model.forward, fullgraph=True, options=options)
    if not file.exists():
        with torch._dynamo.config.patch(enable_aot_compile=True):
            compiled = torch.compile(Model.forward, fullgraph=True, options=options)
            function = compiled.aot_compile(((model, dummy), {}))
        function.save_compiled_function(str(file))
        return function
    print("loaded", file=sys.stderr)
    with file.open("rb") as saved:
        return torch.compiler.load_compiled_function(saved, f_globals=globals())


@torch.inference_mode()
def serve(model, folder, words):
    torch._dynamo.mark_dynamic(dummy := torch.zeros(16, dtype=torch.long), 0)
    step = prepare(model, dummy, folder / "model", words)
    step(model, dummy)
    CONTEXT["position"], tokens, answer = 0, torch.tensor([3, 1, 4, 1, 5]), []
    for _ in range(6):
        hidden = step(model, tokens)
        CONTEXT["position"] += len(tokens)
        tokens = (hidden[-1:] @ model.embed.weight.T).argmax(-1)
        answer += tokens.tolist()
    print(answer, CONTEXT["calls"], CONTEXT["cache"].sum().item())


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    serve(Model(), Path(sys.argv[1]), sys.argv[2:])

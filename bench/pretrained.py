"""Watches pretrained models: sound, and with one norm or activation wrong at a random place.

    python pretrained.py [--faults N] [--sizes] [MODEL:DTYPE[:train] ...]

It needs `transformers`, and downloads the models. For faults, each norm and activation is followed
by a gain of ones. A fault is the compiled code reading another gain, so one compile serves all.
"""

import argparse
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch._inductor.compile_fx import compile_fx

from harness.checkpoints.recording import Recording
from harness.model.watch_options import WatchOptions
from harness.reporting.watched_run import WatchedRun
from harness.results.journal import Journal
from harness.watching.graph import WatchedGraph
from harness.watching.start import Watch

TEXT = "The compiler rewrote the program, and nobody noticed that the answer had changed until the next morning."  # noqa: E501
MODELS = {
    "decoder": ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "encoder": ("AutoModel", "sentence-transformers/all-MiniLM-L12-v2"),
    "seq2seq": ("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
    "vit": ("AutoModel", "facebook/dinov2-small"),
    "resnet": ("AutoModelForImageClassification", "microsoft/resnet-50"),
    "speech": ("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"),
}
RUNS = [f"{kind}:{dtype}" for kind in MODELS for dtype in ("float32", "bfloat16")]
RUNS += [f"{x}:{y}:train" for x in ("encoder", "resnet") for y in ("float32", "bfloat16")]
SIZES = {
    "float32": [1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 1e-3],
    "bfloat16": [0.01, 0.015, 0.02, 0.03, 0.1, 0.3, 1, 3],
}


def inputs_of(kind, name, dtype):
    if kind in ("vit", "resnet"):
        coarse = torch.randn(2, 3, 12, 12)
        return {
            "pixel_values": torch.nn.functional.interpolate(coarse, 84, mode="bicubic").to(dtype)
        }
    if kind == "speech":
        seconds = torch.arange(32000) / 16000
        sound = (seconds * 2000 * (1 + seconds)).sin() * 0.3 + torch.randn(32000) * 0.02
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        features = extractor(sound.numpy(), sampling_rate=16000, return_tensors="pt").input_features
        words = torch.tensor([[50258, 50259, 50359, 50363, 440, 31958]])
        return {
            "input_features": features.to(dtype),
            "decoder_input_ids": words,
            "use_cache": False,
        }
    words = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    more = {"decoder_input_ids": words[:, :9].clone()} if kind == "seq2seq" else {}
    return {"input_ids": words, **more} | ({} if kind == "encoder" else {"use_cache": False})


def add_gains(model, inputs, channels):
    """Returns each gain, by its module's path, and the channels that are not zero anyway."""
    gains, live = {}, {}

    def measure(path, output):
        rows = output.movedim(channels, 0).flatten(1)
        live[path] = rows.any(1).nonzero()[:, 0].tolist()
        gains[path] = output.new_ones(
            len(rows), *[1] * (output.dim() - 1 - channels % output.dim())
        )

    chosen = {
        path: each
        for path, each in model.named_modules()
        if re.search("Norm|ReLU|GELU|SiLU", type(each).__name__)
    }
    hooks = [
        x.register_forward_hook(lambda _, __, y, p=p: measure(p, y)) for p, x in chosen.items()
    ]
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    for path, gain in gains.items():
        chosen[path].register_buffer("gain", gain)
        chosen[path].register_forward_hook(lambda module, _, output: output * module.gain)
    return gains, live


def layer_of(path):
    return re.match(r"(.*\.(layers?|block)\.\d+)?", path)[0]


class Bench:
    def __init__(self, run, folder, has_faults=False):
        kind, self.dtype, *self.trains = run.split(":")
        loader, name = MODELS[kind]
        dtype = getattr(torch, self.dtype)
        torch.manual_seed(0)
        model = getattr(transformers, loader).from_pretrained(name, dtype=dtype)
        self.model = model.train(bool(self.trains)).requires_grad_(bool(self.trains))
        for each in model.modules():  # Inductor's dropout is not eager's.
            if isinstance(each, torch.nn.Dropout):
                each.p = 0.0
        self.inputs = inputs_of(kind, name, dtype)
        if has_faults:
            self.gains, self.live = add_gains(model, self.inputs, 1 if kind == "resnet" else -1)
        self.misread, self.folder = {}, folder
        self.compiled = torch.compile(lambda given: model(**given)[0], backend=self.backend)

    def backend(self, graph, examples):
        compiled = compile_fx(graph, examples)
        return lambda *args: compiled(*(self.misread.get(id(each), each) for each in args))

    def call(self):
        start = time.perf_counter()
        with torch.set_grad_enabled(bool(self.trains)):
            result = self.compiled(self.inputs)
            if self.trains:
                (result.float() * torch.randn(result.shape)).mean().backward()
                self.model.zero_grad()
        return time.perf_counter() - start

    def found_with(self, path, factor, channel=None):
        """Returns the findings of a call in which that gain is misread."""
        wrong = self.gains[path].clone()
        wrong[... if channel is None else channel] = factor
        self.misread, found = {id(self.gains[path]): wrong}, []
        graphs = []

        def report(graph, new, *_):
            found.extend(new)
            graph.is_wrong = bool(found)
            graphs.append(graph)

        with mock.patch.object(WatchedGraph, "report", report):
            self.call()
        for each in graphs:  # Or its next call would not be checked.
            each.is_wrong = False
        self.misread = {}
        return found

    def sound(self):
        self.call()
        checked = statistics.median(self.call() for _ in range(2))
        with mock.patch.object(WatchedGraph, "choose", lambda *_: None):
            plain = statistics.median(self.call() for _ in range(3))
        run = WatchedRun()
        run.read(Journal(self.folder))
        for each in [*run.records, *run.problems]:
            print(
                *each.failures,
                *each.unchecked,
                sep="\n",
                end="\n" * bool(each.failures or each.unchecked),
            )
        print(
            f"  {'FAILS' if run.failed else 'passes'}, {len(run.unchecked)} unchecked, "
            f"{run.summary()['checkpoints']}; checked {checked:.2f} s, {checked / plain:.1f} plain",
            flush=True,
        )

    def faults(self, number, draw):
        for _ in range(number):
            path = draw.choice(list(self.gains))
            fault = draw.choice([(1.03, None), (0, draw.choice(self.live[path]))])
            found = self.found_with(path, *fault)
            named = found[0].module if found else ""
            is_right = len(found) == 1 and layer_of(named) == layer_of(path)
            verdict = "caught" if is_right else "ELSEWHERE" if found else "MISSED"
            print(f"  {verdict}: {path} {fault} -> {named} ({len(found)})", flush=True)

    def smallest(self):
        """The smallest scale of a norm at two thirds of the depth that is caught."""
        norms = [path for path in self.gains if "norm" in path.lower()]
        path = norms[len(norms) * 2 // 3]

        def first():
            return next((x for x in SIZES[self.dtype] if self.found_with(path, 1 + x)), None)

        print(f"  {path}: with checkpoints {first()}", flush=True)
        with mock.patch.object(Recording, "_can_copy", lambda _: False):
            print(f"  {path}: by the ends alone {first()}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=RUNS)
    parser.add_argument("--faults", type=int, default=0, help="for each run")
    parser.add_argument("--sizes", action="store_true", help="find the smallest fault caught")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("torch", torch.__version__, "transformers", transformers.__version__)
    for each in options.runs:
        print(each, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            Journal.create(Path(scratch))
            watch = Watch(WatchOptions(scratch, scratch, calls=None, blame=False), False)
            torch.compiler.reset()
            watch.begin()
            bench = Bench(each, Path(scratch), options.faults or options.sizes)
            bench.sound()
            bench.faults(options.faults, random.Random(f"{each} {options.seed}"))
            if options.sizes:
                bench.smallest()
            watch.end()

"""Measures the figures in docs/performance.md. Each is a ratio or a difference within one run."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
RUNNERS = {"by hand": ["by_hand.py"], "pytest": PYTEST, "pytest -n 2": [*PYTEST, "-n", "2"]}
SHORTCUTS = [
    *("with_room_for_frames", "collecting_only_new_objects", "not_collecting"),
    *("stop_collecting", "without_bookkeeping"),
]


def run(folder, arguments, cache="cache", **variables):
    """The seconds that a whole process takes, and its output."""
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(folder / cache), **variables}
    # torch has its bytecode from its installation, and a checkout of the harness must have too.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    # Inductor keeps its precompiled headers under the temporary folder, whatever the cache is.
    environment["TMPDIR"] = environment["TORCHINDUCTOR_CACHE_DIR"]
    (folder / cache).mkdir(exist_ok=True)
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stdout}{done.stderr[-4000:]}")
    return time.perf_counter() - start, done.stdout


def speed(folder, rounds):
    run(folder, [*PYTEST, "-n", "2", "--update-goldens"])
    seconds = {(state, name): [] for state in ("cold", "warm") for name in RUNNERS}
    for number in range(rounds):
        names = list(RUNNERS)[:: -1 if number % 2 else 1]
        for state in ("cold", "warm"):  # The second run has the first one's cache.
            for index, name in enumerate(names):
                seconds[state, name].append(run(folder, RUNNERS[name], f"{number}-{index}")[0])
    for (state, name), times in seconds.items():
        ratios = [one / base for one, base in zip(times, seconds[state, "by hand"], strict=True)]
        print(f"{state} {name:12} {statistics.median(times):5.1f} s   ratio {spread(ratios)}")


def models(folder, rounds):
    for name in ("frozen", "trained", "decoder"):
        harness = [*PYTEST, "-n", "2", "test_models.py", "-k", name]
        commands = {
            "16 modes": harness,
            "quick": [*harness, "--harness-modes=quick"],
        }
        run(folder, [*harness, "--update-goldens"])
        ratios = {title: [] for title in commands}
        for _ in range(rounds):
            base = run(folder, ["by_hand.py", name])[0]
            for title, command in commands.items():
                ratios[title].append(run(folder, command)[0] / base)
        print(f"{name}, warm: by hand {base:.0f} s")
        for title, each in ratios.items():
            print(f"  pytest -n 2, {title:10} ratio {spread(each)}", flush=True)


def costs(folder, rounds):
    run(folder, ["costs.py"])
    print(run(folder, ["costs.py"])[1], end="")


def savings(folder, rounds):
    """Runs each pair at once and counts CPU time, since a shared machine's speed drifts."""
    command = [*PYTEST, "-n", "2", "-p", "without"]
    run(folder, [*command, "--update-goldens"])
    with ProcessPoolExecutor(2) as pool:
        for name in SHORTCUTS:
            pairs = (
                pool.map(cpu_seconds, [folder] * 2, [command] * 2, ["", name])
                for _ in range(rounds)
            )
            saved = [1 - on / off for on, off in pairs]
            extremes = f"({min(saved):.0%} to {max(saved):.0%})"
            print(f"{name:28} saves {statistics.median(saved):.1%} {extremes}", flush=True)


def cpu_seconds(folder, arguments, without):
    before = os.times()
    run(folder, arguments, BENCH_WITHOUT=without)
    after = os.times()
    return (
        after.children_user + after.children_system - before.children_user - before.children_system
    )


def scale(folder, rounds):
    run(folder, [*PYTEST, "-n", "2", "--update-goldens"])
    for golden in list(folder.glob("goldens/cells/*_0.golden")):
        name, text = golden.stem, golden.read_text()
        for copy in (f"{name[:-1]}{number}" for number in range(1, 16)):
            golden.with_stem(copy).write_text(text.replace(f"def {name}(", f"def {copy}("))
    one = run(folder, PYTEST)[0]
    _, output = run(folder, [*PYTEST, "-p", "marks", "-s"], BENCH_COPIES="16")
    marks = [line.split()[1:] for line in output.splitlines() if line.startswith("mark ")]
    seconds, memory = ({int(each[0]): float(each[at]) for each in marks} for at in (1, 2))
    print(f"1,280 cells take {seconds[1280] / one:.1f} times as long as a run of 128")
    tenths = seconds[256] - seconds[128], seconds[2048] - seconds[1920]
    print(f"the last 128 of 2,048 cells take {tenths[1] / tenths[0]:.2f} of the second 128")
    print(f"memory after 2,000 cells is {memory[2000] / memory[200]:.2f} of that after 200")


def size(folder, rounds):
    peak = int(run(folder, ["large_argument.py"])[1])
    print(f"a 1 GiB argument peaks {peak / 1e9:.2f} GB above the idle process")
    ratio = float(run(folder, ["large_graph.py"])[1])
    print(f"a 10,000-node graph takes {ratio:.1f} times as long as a 1,000-node one")
    few, many = (run(folder, ["large_log.py", str(graphs)])[1].split() for graphs in (500, 5000))
    times, memory = (float(large) / float(small) for small, large in zip(few, many, strict=True))
    print(f"5,000 changed graphs take {times:.1f} times the time of 500, {memory:.1f} the memory")


def watch(folder, rounds):
    commands = {"plain": ["decoding.py"], "watched": ["-m", "harness", "watch", "decoding.py"]}
    for state in ("cold", "warm"):  # The second run has the first one's cache.
        pairs = [
            [run(folder, command, f"{number}-{name}") for name, command in commands.items()]
            for number in range(rounds)
        ]
        ratios = [watched[0] / plain[0] for plain, watched in pairs]
        print(f"{state}: {pairs[0][0][0]:.0f} s unwatched; watched, ratio {spread(ratios)}")
    (digest, *_), (watched, early, late) = (output.split() for _, output in pairs[0])
    print(f"the logits are {'the same' if digest == watched else 'NOT the same'}")
    print(f"memory after 1,000 steps is {int(late) / int(early):.2f} of that after 100")


def checked(folder, rounds):
    def both(*program):
        watching = ["-m", "harness", "watch", "--calls=all", "--unchecked=fail"]
        outputs = (run(folder, [*each, "checked_calls.py", *program])[1] for each in ([], watching))
        return [list(map(float, each.split())) for each in outputs]

    for program in (["decoder", "bfloat16"], ["decoder", "float32"], ["resnet"]):
        pairs = [both(*program) for _ in range(rounds)]
        ratios = [watched[0] / plain[0] for plain, watched in pairs]
        print(*program, f"{pairs[0][0][0]:.2f} s plain; checked, ratio {spread(ratios)}")
    ratios = [both("cache", "3072")[1][0] / both("cache", "4")[1][0] for _ in range(rounds)]
    print(f"a checked call with a cache of 3 GiB, over one with 4 MiB: {spread(ratios)}")
    plain, watched = both("weights", "4096")
    print(f"peak memory with 4 GiB of weights, watched over unwatched: {watched[1] / plain[1]:.2f}")


def spread(ratios):
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (speed, models, costs, savings, scale, size, watch, checked)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts), default="speed")
    parser.add_argument("--rounds", type=int, default=3, help="of the parts that repeat")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(Path(__file__).parent, Path(scratch, "bench"))
        parts[arguments.part](copy, max(arguments.rounds, 1))

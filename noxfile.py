"""The sessions of `./nox -s NAME`. Arguments after `--` go to pytest."""

import runpy
import shutil
from pathlib import Path

import nox

TORCH = "torch==2.13.0"
# `===` leaves out `2.13.0+cpu`. This build brings its own Triton.
CUDA_TORCH = "torch===2.13.0"
TRITON = "triton==3.7.1; sys_platform == 'linux'"
# The short fuzz has a fixed seed, and another Hypothesis would draw other programs from it.
HYPOTHESIS = "hypothesis==6.177.3"
NEWEST_TESTED_TORCH = "torch==2.16.0"
VERSIONS = {
    "2.8": "torch==2.8.*",
    "2.11": "torch==2.11.*",
    "2.13": "torch==2.13.*",
    "newest": NEWEST_TESTED_TORCH.replace("==", ">="),
}
_CONFIRM_TORCH = """
import sys, torch
from packaging.requirements import Requirement
print("torch", torch.__version__)
if not Requirement(sys.argv[1]).specifier.contains(torch.__version__, prereleases=True):
    sys.exit(f"This session is for {sys.argv[1]}.")
"""

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "virtualenv"


def install(session: nox.Session, torch: str, *others: str) -> None:
    session.install(torch, *others)
    confirm_torch(session, torch)


def confirm_torch(session: nox.Session, torch: str, python: str = "python") -> None:
    """Prints the torch that is there, and fails for another, which an installer may put in."""
    session.run(python, "-c", _CONFIRM_TORCH, torch, external=True, log=False)


@nox.session
def cases(session: nox.Session) -> None:
    """Run the bundled cases against their goldens."""
    install(session, TORCH, TRITON, HYPOTHESIS, "ninja", "-e", ".")
    session.run("pytest", "-n", "auto", "-o", "testpaths=cases", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the harness's own tests but the slow ones, and the bundled cases."""
    install(session, TORCH, TRITON, HYPOTHESIS, "-e", ".[test]")
    # The catalogue tests torch more than the harness. `cases` runs all of it.
    sample = "default and not workaround and static and v2"
    chosen = ["-m", "not slow", "-k", f"not known_bugs or ({sample})"]
    session.run("pytest", "-n", "auto", *chosen, *session.posargs)


@nox.session
def slow(session: nox.Session) -> None:
    """Run the tests that `tests` leaves out for time."""
    install(session, TORCH, TRITON, HYPOTHESIS, "-e", ".[test]")
    session.run("pytest", "-n", "auto", "-m", "slow", *session.posargs)


@nox.session
def unit(session: nox.Session) -> None:
    """Run the unit tests, in under a minute."""
    install(session, TORCH, TRITON, HYPOTHESIS, "-e", ".[test]")
    session.run("pytest", "-n", "auto", "tests/unit", *session.posargs)


@nox.session(venv_backend="uv")
@nox.parametrize("torch", list(VERSIONS.values()), ids=list(VERSIONS))
def versions(session: nox.Session, torch: str) -> None:
    """Run the bundled cases on four versions of torch, oldest first. Each takes about 5 GB."""
    install(session, torch, "--upgrade-package=torch", HYPOTHESIS, "-e", ".[test]")
    session.run("pytest", "-n", "auto", "-o", "testpaths=cases", *session.posargs)


@nox.session(venv_backend="uv")
def newest(session: nox.Session) -> None:
    """Run a sample on the newest torch that is supported, with each bug that only v1 shows."""
    install(session, NEWEST_TESTED_TORCH, HYPOTHESIS, "-e", ".[test]")
    sample = "static and default and (not known_bugs or v1 and not workaround) or fuzzed"
    session.run("pytest", "-n", "auto", "cases", "-k", sample, *session.posargs)
    # These rest on seeing what torch does inside.
    names = ("sharing", "setup_faults", "watch", "watch_engines", "checkpoints")
    probes = ["tests/unit/_torch", *(f"tests/integration/test_{each}.py" for each in names)]
    chosen = "not stops_no_op and not on_each_path and not through_a_triton_kernel"
    session.run("pytest", "-n", "auto", *probes, "-k", chosen, *session.posargs)


@nox.session(venv_backend="uv")
def lowest(session: nox.Session) -> None:
    """Run a sample on the lowest version of each dependency that pyproject.toml allows."""
    session.install("--resolution=lowest-direct", "-e", ".")
    confirm_torch(session, VERSIONS["2.8"])
    sample = "static and v2 and default and not known_bugs or fuzzed"
    tests = ["tests/integration/test_devices.py", "tests/integration/test_spawning.py"]
    session.run("pytest", "-n", "auto", "cases", "-k", sample, *session.posargs)
    session.run("pytest", "-n", "auto", "tests/unit/graphs", *tests, *session.posargs)


@nox.session
def cuda(session: nox.Session) -> None:
    """Run the cases and a short fuzz on the GPU. With `-- --installed`, use the torch at hand."""
    gpus = runpy.run_path(str(Path(__file__).parent / "harness" / "system" / "gpus.py"))
    try:
        gpus["free_memory"]()
    except gpus["NoGpuError"] as error:
        session.error(f"This session needs an NVIDIA GPU, but {error}")
    arguments = [each for each in session.posargs if each != "--installed"]
    python = "python"
    if "--installed" in session.posargs:
        python = shutil.which("python3") or session.error("There is no python3 on the PATH.")
        confirm_torch(session, "torch>=2.8", python)
    else:
        install(session, CUDA_TORCH, HYPOTHESIS, "ninja", "-e", ".")
    pytest = [python, "-m", "pytest", "-n", "auto", "--harness-device=cuda"]
    session.run(*pytest, "-o", "testpaths=cases", *arguments, external=True)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz for ten minutes. A later --harness-fuzz sets another time."""
    install(session, TORCH, "-e", ".")
    session.run("pytest", "-n", "auto", "--harness-fuzz=600", "cases/fuzzed.py", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Time the harness against a loop by hand. `-- --help` lists the other parts."""
    install(session, TORCH, "-e", ".", *["transformers"] * ("checked" in session.posargs))
    session.run("python", "bench/run.py", *session.posargs)


@nox.session
def catalogue(session: nox.Session) -> None:
    """Generate the catalogue's page and data from cases/known_bugs."""
    install(session, TORCH, "-e", ".")
    session.run("python", "tools/catalogue.py")


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the layering of imports."""
    install(session, TORCH, "-e", ".[lint]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")

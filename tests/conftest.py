import sys
import textwrap

import pytest
import torch

# These are run as copies, so that no update can rewrite them.
collect_ignore = ["released"]

PRELUDE = '''\
import pytest
import torch
from expecttest import Expect
from harness import calls, case, check, known_bug, no_copies, op

@op("(Tensor(a!) x) -> ()")
def bump(x):
    x.add_(1)

def vector():
    return (torch.arange(4.0),)

def loses_writes(graph, examples):
    """A backend that runs the graph on copies of the inputs."""
    return lambda *args: graph(*[a.clone() if torch.is_tensor(a) else a for a in args])

def loses_dynamic_writes(graph, examples):
    dynamic = any(isinstance(example, torch.SymInt) for example in examples)
    return loses_writes(graph, examples) if dynamic else graph

ONE = "aot_eager-static-v2-default"
TWO = "aot_eager-static-default"
'''


@pytest.fixture(autouse=True)
def seed():
    """A test draws the same data, whichever tests ran before it."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def no_shrinking(monkeypatch):
    """It takes seconds for each failure, and has tests of its own."""
    monkeypatch.setenv("TORCH_OP_HARNESS_SHRINK_SECONDS", "0")


@pytest.fixture
def shrinking(no_shrinking, monkeypatch):
    monkeypatch.setenv("TORCH_OP_HARNESS_SHRINK_SECONDS", "600")


class Project:
    """A throw-away project with no conftest.py and no ini file."""

    def __init__(self, pytester, options):
        self.pytester = pytester
        self.root = pytester.path
        self.options = options

    def write(self, path, text, prelude=PRELUDE):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(prelude + textwrap.dedent(text), encoding="utf-8")
        return file

    def edit(self, path, old, new):
        file = self.root / path
        assert old.encode() in file.read_bytes()
        file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))

    def run(self, *args):
        return self.pytester.runpytest_inprocess(*self.options, *args)

    def run_serially(self, *args):
        return self.pytester.runpytest_inprocess(*args)

    def goldens(self):
        folder = self.root / "goldens"
        files = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:randomly -p no:pytest-golden --harness-no-blame")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("EXPECTTEST_ACCEPT", raising=False)
    # A file may be edited and imported again within one second.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget_project_modules(snapshot):
        # pytester would unload torch's modules too, and they cannot be imported twice.
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(pytester.path)):
                del sys.modules[name]
        sys.modules.update(snapshot._SysModulesSnapshot__saved)

    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", forget_project_modules)
    return Project(pytester, [])


@pytest.fixture(
    params=[[], pytest.param(["-n", "2"], marks=pytest.mark.slow)], ids=["serial", "xdist"]
)
def either(project, request):
    """The project, run serially and then under xdist."""
    project.options = request.param
    return project

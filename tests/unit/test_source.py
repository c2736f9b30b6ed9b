"""Rules for the source that no linter knows."""

import ast
import graphlib
from pathlib import Path

import harness

ROOT = Path(harness.__file__).parent
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")
}
FACTORIES = (
    *("empty", "empty_strided", "zeros", "ones", "full", "tensor", "arange", "eye"),
    *("rand", "randn", "randint"),
)


def test_each_tensor_of_the_harness_names_its_device():
    """The user may have set a default device."""
    calls = [
        (file, node)
        for file, tree in TREES.items()
        if file != "fuzzing/arithmetic.py"  # It is the kernels of generated programs.
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).removeprefix("torch.") in FACTORIES
        if ast.unparse(node.func).startswith("torch.")
    ]
    unplaced = [
        f"{file}:{node.lineno}"
        for file, node in calls
        if not {"device", None} & {each.arg for each in node.keywords}
    ]
    assert len(calls) > 20 and not unplaced


def importers(*modules):
    """The files that import one of these modules, or from it."""

    def imported(node):
        return [node.module, *(f"{node.module}.{each.name}" for each in node.names)]

    return {
        file
        for file, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and set(imported(node)) & set(modules)
    }


def test_few_files_know_of_the_other_ranks():
    own = ["_torch.distributed.peers", "_torch.distributed.collectives"]
    own += ["execute.rank_executor", "api.rank_consensus"]
    files = {name.replace(".", "/") + ".py" for name in own}
    assert files <= TREES.keys()
    assert len(files | importers(*(f"harness.{name}" for name in own))) <= 8


def test_only_the_executors_test_how_a_process_ended():
    files = importers("harness.execute.endings")
    assert files and all(each.startswith("execute/") for each in files)


def test_there_is_no_import_cycle():
    """Imports for type checkers, and those inside functions, count too."""
    names = {f"harness.{x.removesuffix('.py').replace('/', '.')}": x for x in TREES}
    names = {name.removesuffix(".__init__"): file for name, file in names.items()}
    imports = {file: set() for file in TREES}
    for file, tree in TREES.items():
        for node in (each for each in ast.walk(tree) if isinstance(each, ast.ImportFrom)):
            for each in node.names:
                if found := names.get(f"{node.module}.{each.name}") or names.get(node.module):
                    imports[file].add(found)
    assert sum(map(len, imports.values())) > len(TREES)
    graphlib.TopologicalSorter(imports).prepare()

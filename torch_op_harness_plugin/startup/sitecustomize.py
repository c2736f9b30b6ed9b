"""Starts the watch in each Python under `harness watch`, which puts this folder on PYTHONPATH.

It imports neither torch nor `harness` before the program imports Dynamo, since a program may set
torch's variables first, or have a `harness` of its own.
"""

import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path

_HERE = Path(__file__).parent
_OPTIONS = os.environ.get("TORCH_OP_HARNESS_WATCH")


def _give_up(why: str) -> None:
    line = json.dumps(["unwatched", f"{sys.executable} was not watched: {why}.", None])
    journal = Path(json.loads(_OPTIONS or "")["folder"], "journal.jsonl")
    if journal.exists():
        with journal.open("a", encoding="ascii") as file:
            file.write(line + "\n")


def _begin(_: object) -> None:
    found = importlib.util.find_spec("harness")
    if found and found.origin and Path(found.origin).parents[1].samefile(_HERE.parents[1]):
        importlib.import_module("harness.watching.start").begin_for_process(_OPTIONS)
    else:
        _give_up("there, `harness` is not torch-op-harness")


def _run_the_hidden_one() -> None:
    sys.path[:] = [each for each in sys.path if each != str(_HERE)]
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    if _OPTIONS and importlib.util.find_spec("wrapt"):
        importlib.import_module("wrapt").register_post_import_hook(_begin, "torch._dynamo")
    elif _OPTIONS and importlib.util.find_spec("torch"):
        _give_up("torch-op-harness is not installed for it")
    _run_the_hidden_one()

"""Whose code a file is."""

import importlib
import json

import pytest
import torch
from planting import ONE, check, loses_writes, only_failure, vector

import harness
from harness.system.origins import Origin, origin_of_file, origin_of_module


@pytest.mark.parametrize(
    ("module", "origin"),
    [
        (harness, Origin.HARNESS),
        (pytest, Origin.TEST_TOOL),
        (torch.nn, Origin.TORCH),
        (json, Origin.PYTHON),
        (importlib.import_module("jinja2"), Origin.INSTALLED),
        (importlib.import_module("planting"), Origin.USER),
    ],
)
def test_a_module_and_its_file_agree(module, origin):
    assert origin_of_module(module.__name__) is origin_of_file(module.__file__) is origin


@pytest.mark.parametrize("folder", ["ml-packages", "my-site-packages", "torch", "harness"])
def test_a_folders_name_makes_nothing_installed(folder):
    assert origin_of_file(f"/home/me/{folder}/model.py") is Origin.USER


HELPER = """
import torch

CACHE = torch.zeros(4)

def store(x):
    return CACHE.add_(x) * 2
"""


def test_state_in_a_helper_under_ml_packages_is_restored_and_compared(tmp_path, monkeypatch):
    (folder := tmp_path / "ml-packages").mkdir()
    (folder / "cache_helper.py").write_text(HELPER)
    monkeypatch.syspath_prepend(folder)
    store = importlib.import_module("cache_helper").store
    assert check(lambda x: store(x), vector, backend="eager", modes=ONE).ok
    report = check(lambda x: store(x).sum() * 0, vector, backend=loses_writes, modes=ONE)
    assert "`CACHE` differs" in only_failure(report, "mutation")

"""Marks for bugs that have been measured on the CPU alone."""

import dataclasses

import pytest
import torch

from harness import known_bug

_WRONG = ["crash", "output", "mutation", "metadata", "aliasing", "gradient"]


def on_the_cpu(*bugs):
    """Strict marks for the CPU. On a GPU the bug may show in any mode or way, or not at all."""
    kinds = sorted({*_WRONG, *(kind for bug in bugs for kind in bug.kinds)})
    reason = f"not measured on a GPU; on the CPU: {bugs[0].reason}"
    elsewhere = known_bug(reason, kinds=kinds, device="cuda", strict=False)
    return [*(dataclasses.replace(bug, device="cpu") for bug in bugs), elsewhere]


def skipped_from(version, reason):
    """For a bug that torch has mended by refusing the program."""
    return pytest.mark.skipif(torch.__version__ >= version, reason=reason)

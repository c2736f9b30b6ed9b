"""Shortens Inductor's tests of which vector instruction sets the C++ compiler can build."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any
from unittest import mock


@contextmanager
def probing_once() -> Iterator[None]:
    """Each process would otherwise start another Python for each set that the CPU has."""
    from torch._inductor import cpu_vec_isa
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    probe = cpu_vec_isa.VecISA.check_build

    def remembering(isa: Any, code: str) -> bool:
        # It names the compiler's version, the flags and torch's version.
        fingerprint = cpu_vec_isa._get_isa_dry_compile_fingerprint(isa.build_arch_flags())
        digest = hashlib.sha256((fingerprint + code).encode()).hexdigest()
        mark = Path(cache_dir(), f"harness-probed-{digest[:32]}")
        if mark.exists():
            return True
        if passed := probe(isa, code):
            with suppress(OSError):
                mark.touch()
        return passed

    with mock.patch.object(cpu_vec_isa.VecISA, "check_build", remembering), _side_by_side():
        yield


@contextmanager
def _side_by_side() -> Iterator[None]:
    """Inductor probes one set after another, seconds each, while every other worker waits."""
    from torch._inductor import cpu_vec_isa

    read_flags = cpu_vec_isa.x86_isa_checker

    def probing_ahead() -> list[str]:
        flags = read_flags()
        with ThreadPoolExecutor() as pool:
            for isa in cpu_vec_isa.supported_vec_isa_list:
                if set(str(isa).split()) <= set(flags):
                    # Each set keeps its answer. An error is raised again when Inductor asks.
                    pool.submit(copy_context().run, bool, isa)
        return flags

    with mock.patch.object(cpu_vec_isa, "x86_isa_checker", probing_ahead):
        yield

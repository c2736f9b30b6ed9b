"""Remembers that the C++ compiler passed Inductor's test of a vector instruction set."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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

    with mock.patch.object(cpu_vec_isa.VecISA, "check_build", remembering):
        yield

"""The shortened probe of vector instructions gives the answers that Inductor's own gives."""

import pytest
from torch._inductor import cpu_vec_isa

from harness._torch.compiler.shortcuts import remembered_probe
from harness._torch.patches import Patch


@pytest.mark.parametrize("answer, probes", [(True, 1), (False, 2)])
def test_only_a_passed_probe_is_remembered(monkeypatch, tmp_path, answer, probes):
    asked = []
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu_vec_isa.VecISA, "check_build", lambda *_: asked.append(1) or answer)
    for _ in range(2):
        with Patch.PROBE.wrap(remembered_probe):
            assert cpu_vec_isa.VecAVX2().check_build("code") is answer
    assert len(asked) == probes

"""The shortened probe of vector instructions gives the answers that Inductor's own gives."""

import platform
import threading

import pytest
from torch._inductor import config, cpu_vec_isa

from harness._torch.compiler.vector_probe import probing_once


@pytest.mark.parametrize("answer, probes", [(True, 1), (False, 2)])
def test_only_a_passed_probe_is_remembered(monkeypatch, tmp_path, answer, probes):
    asked = []
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu_vec_isa.VecISA, "check_build", lambda *_: asked.append(1) or answer)
    for _ in range(2):
        with probing_once():
            assert cpu_vec_isa.VecAVX2().check_build("code") is answer
    assert len(asked) == probes


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Only x86 has several sets to probe")
def test_the_sets_of_this_cpu_are_probed_side_by_side(monkeypatch):
    both_running, settings = threading.Barrier(2, timeout=60), {}

    class Isa(str):
        def __bool__(self):
            if self not in settings:
                both_running.wait()
                settings[self] = config.cpp.simdlen
            return self != "broken"

    isas = [Isa("absent"), Isa("broken"), Isa("sound")]
    monkeypatch.setattr(cpu_vec_isa, "supported_vec_isa_list", isas)
    monkeypatch.setattr(cpu_vec_isa, "x86_isa_checker", lambda: ["broken", "sound"])
    with config.patch({"cpp.simdlen": 256}), probing_once():
        assert cpu_vec_isa.valid_vec_isa_list.__wrapped__() == ["sound"]
    assert settings == {"broken": 256, "sound": 256}

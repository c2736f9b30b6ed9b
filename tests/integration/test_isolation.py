"""A cell leaves the process as it found it, and the process cannot hide a graph from it."""

import gc
import logging
import random

import numpy
import pytest
import torch
from planting import ONE, bump, bumped, check, vector

INDUCTOR = f"inductor-{ONE}"


def process_state():
    loggers = {
        name: (logger.level, logger.propagate, list(logger.handlers), sorted(vars(logger)))
        for name, logger in logging.root.manager.loggerDict.items()
        if isinstance(logger, logging.Logger) and name.startswith("torch")
    }
    configs = torch._dynamo.config, torch._inductor.config, torch._functorch.config
    return {
        "loggers": loggers,
        "settings": [config.get_config_copy() for config in configs],
        "random": (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[2]),
        "switches": (torch.is_grad_enabled(), torch.get_default_dtype()),
        "dispatch": str(torch._C._dispatch_tls_local_include_set()),
        "inference": torch.is_inference_mode_enabled(),
    }


def meddles(graph, examples):
    torch._inductor.config.size_asserts = False
    torch._inductor.config.post_grad_fusion_options["planted"] = {}
    torch._dynamo.config.specialize_int = True

    def run(*args):
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        raise RuntimeError("planted")

    return run


def views_in_an_inference_block(x):
    with torch.inference_mode():
        square = x.view(2, 2) * 2
        bump(square[0])
        return square.t().sum(0)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (bumped, {"modes": "inductor-dynamic-v1"}),
        (bumped, {"modes": ONE, "backend": meddles}),
        (views_in_an_inference_block, {"modes": "aot_eager-static-v2"}),
    ],
    ids=["passing", "meddling backend", "failed compile"],
)
def test_the_process_is_left_as_found(function, options):
    check(function, vector, **options)  # Torch makes loggers as it imports more of itself.
    torch.manual_seed(5)
    before = process_state()
    check(function, vector, **options)
    gc.collect()
    assert process_state() == before
    assert torch._inductor.config.size_asserts and torch.get_default_dtype() == torch.float32
    assert not torch._inductor.config.post_grad_fusion_options


def keeps_its_error_in_a_cycle(graph, examples):
    try:
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)
    except Exception as error:
        error.itself = error
        raise


@pytest.mark.parametrize("backend", ["aot_eager", keeps_its_error_in_a_cycle])
def test_a_failed_compile_does_not_change_the_next_verdict(backend):
    assert not check(views_in_an_inference_block, vector, backend=backend, modes=ONE).ok
    gc.collect()
    bump(torch.ones(2))
    assert check(bumped, vector, modes="aot_eager-v2").ok


def test_warm_caches_hide_no_graph():
    with torch._inductor.config.patch(fx_graph_cache=True, fallback_random=True):
        for _ in range(2):
            torch.compiler.reset()
            torch.compile(bumped, dynamic=False, fullgraph=True)(*vector())
        reports = [check(bumped, vector, modes=INDUCTOR) for _ in range(2)]
    assert all(report.ok for report in reports)
    assert "post_grad" in reports[1].graphs[INDUCTOR]


@pytest.mark.slow
def test_caches_forced_on_by_the_environment_hide_no_graph(project, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_FX_GRAPH_CACHE", "1")
    monkeypatch.setenv("TORCHINDUCTOR_AUTOGRAD_CACHE", "1")
    monkeypatch.setenv("TORCH_LOGS", "post_grad_graphs")
    project.write(
        "test_twice.py",
        f"""
        def test_twice():
            for _ in range(2):
                report = check(lambda x: bump(x), vector, modes="{INDUCTOR}")
                assert report.ok and "post_grad" in report.graphs["{INDUCTOR}"]
            assert torch._inductor.config.fx_graph_cache
        """,
    )
    result = project.pytester.runpytest_subprocess("-s", "-W", "error::DeprecationWarning")
    result.assert_outcomes(passed=1)
    # The user's own log still shows, and the ones that were not asked for do not.
    assert result.stderr.str().count("AFTER POST GRAD") == 2
    assert "Forward graph" not in result.stderr.str()


def test_disabled_logging_hides_no_graph():
    logging.disable(logging.CRITICAL)
    try:
        report = check(bumped, vector, modes=INDUCTOR)
    finally:
        logging.disable(logging.NOTSET)
    assert report.ok and "post_grad" in report.graphs[INDUCTOR]


def test_nothing_reaches_the_users_log(caplog, capfd):
    assert check(bumped, vector, modes=f"aot_eager-{ONE}").ok
    assert not caplog.records and "GRAPH" not in capfd.readouterr().err


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_cell_leaves_no_shapes_or_guards_in_memory(backend):
    def alive():
        assert check(bumped, vector, modes=f"{backend}-dynamic-default").ok
        gc.collect()
        names = (type(each).__name__ for each in gc.get_objects())
        return sum(name in ("ShapeEnv", "CheckFunctionManager") for name in names)

    assert alive() >= alive()

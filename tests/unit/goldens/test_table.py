"""The sections of a golden for each device."""

from harness.goldens.table import Golden
from harness.goldens.text import format_golden, parse_golden
from harness.model.modes import Mode

MODE, NOW, LATER = Mode.parse("inductor-static-v2-default"), (2, 13), (2, 16)


def graphs(post_grad="def f():\n    shared", **more):
    return {"aot": "def f():\n    aot", "post_grad": post_grad, **more}


def saved(golden):
    text = format_golden(golden)
    assert format_golden(parse_golden(text)) == text
    return parse_golden(text)


def test_the_cpus_graphs_serve_until_cuda_differs_and_again_once_it_does_not():
    golden = Golden()
    golden.record(MODE, NOW, graphs())
    plain = format_golden(golden)
    assert not golden.record(MODE, NOW, graphs(), "cuda") and format_golden(golden) == plain

    assert golden.record(MODE, NOW, graphs("def f():\n    cuda"), "cuda")
    golden = saved(golden)
    assert format_golden(golden).count(" on cuda: ") == 1
    assert golden.graphs(MODE, NOW, "cuda") == graphs("def f():\n    cuda")
    assert golden.graphs(MODE, NOW) == graphs()

    assert golden.record(MODE, NOW, graphs(), "cuda") and format_golden(golden) == plain


def test_neither_device_drops_the_others_sections():
    golden, on_cuda = Golden(), graphs("def f():\n    cuda")
    golden.record(MODE, NOW, on_cuda, "cuda")
    golden = saved(golden)
    assert not golden.graphs(MODE, NOW)
    golden.record(MODE, NOW, graphs())
    golden.keep_only([], "cpu")
    assert saved(golden).graphs(MODE, NOW, "cuda") == on_cuda
    golden.record(MODE, NOW, graphs())
    golden.keep_only([], "cuda")
    assert saved(golden).graphs(MODE, NOW) == graphs()


def test_cuda_sections_by_version_and_a_stage_that_cuda_lacks():
    golden, only_aot = Golden(), {"aot": graphs()["aot"]}
    golden.record(MODE, NOW, graphs())
    golden.record(MODE, NOW, only_aot, "cuda")
    golden.record(MODE, LATER, graphs(), "cuda")
    golden = saved(golden)
    assert golden.graphs(MODE, NOW, "cuda") == only_aot
    assert golden.graphs(MODE, LATER, "cuda") == graphs()

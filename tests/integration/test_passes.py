"""The bundled passes, broken in each way, and torch's counters."""

import fusion
import norm_quant
import pytest
import split_cat
import torch
from planting import check, only_failure

from harness import DeclarationError, calls, counter, matches, op

V1, V2 = "inductor-static-v1-default", "inductor-static-v2-default"
POST = "post_grad_custom_post_pass"


def fused_by(graph_pass, modes=V2, module=None, setting=POST, **options):
    options = {"expect": fusion.fused(), "inductor_config": {setting: graph_pass}, **options}
    return check(module or fusion.AddThenRelu(), fusion.inputs, sizes=[3], modes=modes, **options)


def test_the_golden_has_a_before_and_an_after():
    report = fused_by(fusion.BOTH.apply)
    graphs = report.graphs[V2]
    assert report.ok and list(graphs) == ["aot", "before_pass", "after_pass", "post_grad"], report
    assert graphs["before_pass"].startswith(f"def {POST}(x: f32[3, 8]")
    assert "fusion.add_relu" in graphs["after_pass"] and "add_relu" not in graphs["before_pass"]


@pytest.mark.parametrize(
    ("form", "modes", "written", "emitted"),
    [(fusion.through_v1, V2, "", "_v2"), (fusion.through_v2, V1, "_v2", "")],
)
def test_a_pattern_for_the_other_functionalization(form, modes, written, emitted):
    report = fused_by(fusion.add_relu_patterns(form).apply, modes)
    message = only_failure(report, "expectation")
    assert "matches(1): your patterns matched 0 times" in message
    assert "calls(fusion::add_relu, 1): the post_grad graph calls it 0 times" in message
    assert (
        f"the pattern is written for `auto_functionalized{written}` and this mode emits "
        f"`auto_functionalized{emitted}`"
    ) in message


@pytest.mark.parametrize("modes", [V1, V2])
def test_an_intermediate_that_is_returned(modes):
    report = fused_by(fusion.BOTH.apply, modes, fusion.AddThenRelu(returns_sum=True))
    assert "also used outside it, or returned" in only_failure(report, "expectation")


def test_a_pattern_for_an_op_that_the_graph_lacks():
    def only_relu(x, y):
        fusion.relu(y, x)

    message = only_failure(fused_by(fusion.BOTH.apply, module=only_relu), "expectation")
    assert "the pattern calls fusion::add, which the graph does not" in message


def test_a_pass_that_does_nothing_and_one_that_is_not_installed():
    message = only_failure(fused_by(lambda graph: None), "expectation")
    assert "changed nothing. Here, ops that write are called through `auto_func" in message
    nothing = [matches(0), calls(fusion.add_relu, 0, at="after_pass")]
    message = only_failure(fused_by(None, expect=nothing), "expectation")
    assert message.count("no pass of yours ran") == 2


def test_torchs_own_matches_do_not_count():
    expect = [matches(0), counter("pattern_matcher_count", 0)]
    message = only_failure(fused_by(lambda graph: None, expect=expect), "expectation")
    assert "matches(" not in message and "pattern_matcher_count" in message


def test_a_wrong_replacement():
    @op("(Tensor(a!) out, Tensor x, Tensor y) -> ()")
    def forgets_relu(out, x, y):
        out.copy_(x + y)

    patterns = fusion.add_relu_patterns(fusion.through_v2, fused=forgets_relu)
    only_failure(fused_by(patterns.apply, expect=matches(1)), "output")


@pytest.mark.parametrize("error", [0, 0.3])
def test_the_fp8_tolerance_takes_a_rounding_but_no_wrong_scale(error):
    @op("(Tensor(a!) out, Tensor x, Tensor weight, Tensor scale) -> ()")
    def scaled(out, x, weight, scale):
        norm_quant.rms_norm_quantise(out, x, weight, scale * (1 + error))

    report = check(
        norm_quant.norm_then_quantise,
        lambda: norm_quant.inputs(7),
        modes=V2,
        inductor_config={POST: norm_quant.fusion(scaled)},
        tolerance=norm_quant.ONE_STEP,
        expect=matches(1),
    )
    assert [failure.kind for failure in report.failures] == (["output"] if error else [])


def test_a_backend_whose_patches_override_the_mode():
    def pinned_to_v1(graph, examples):
        patches = {POST: fusion.V1_ONLY.apply, "enable_auto_functionalized_v2": False}
        return fusion.compile_fx(graph, examples, config_patches=patches)

    report = fused_by(None, "static-default", backend=pinned_to_v1)
    message = only_failure(report, "expectation")
    assert report.failures[0].mode == "pinned_to_v1-static-v2-default"
    assert "v2 did not take effect" in message and "config_patches" in message


@pytest.mark.parametrize("setting", ["pre_grad_custom_pass", "joint_custom_post_pass"])
def test_earlier_passes_are_seen_too(setting):
    def to_cosine(graph):
        for node in graph.nodes:
            swaps = {torch.sin: torch.cos, torch.ops.aten.sin.default: torch.ops.aten.cos.default}
            node.target = swaps.get(node.target, node.target)

    report = check(
        lambda x: torch.sin(x) * 0,
        lambda: torch.randn(4, requires_grad=True),
        modes=V2,
        inductor_config={setting: to_cosine},
        expect=[calls(torch.sin, 1, at="before_pass"), calls(torch.sin, 0, at="after_pass")],
    )
    assert report.ok, report


FUSION = """
import fusion

@case(
    inputs=fusion.inputs, sizes=[3], modes="inductor-static-v2-default", expect=EXPECT,
    inductor_config={"post_grad_custom_post_pass": fusion.BOTH.apply},
)
class Fused(fusion.AddThenRelu):
    pass
"""


@pytest.mark.parametrize(
    ("expect", "said"),
    [
        ("fusion.fused()", "*matched 0 times*"),
        (
            "calls(fusion.add, 1, at='before_pass')",
            "*puts in fusion.add_relu 0 times, not 1*",
        ),
    ],
)
def test_an_update_cannot_make_a_lost_fusion_green(project, expect, said):
    project.write("cases/lost.py", FUSION.replace("EXPECT", expect))
    project.run("--update-goldens").assert_outcomes(passed=1)
    recorded = project.goldens()
    project.edit("cases/lost.py", "fusion.BOTH", "fusion.V1_ONLY")
    result = project.run("--update-goldens")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([said])
    assert project.goldens() == recorded
    project.run().assert_outcomes(failed=1)


def counted(expect, passes=("normalization_pass", "unbind_stack_pass"), program=None, **options):
    config = {split_cat.PRE: {name: {} for name in passes}}
    program = program or split_cat.unbind_then_stack
    options = {"modes": V2, "inductor_config": config, "expect": expect, **options}
    return check(program, split_cat.inputs, **options)


def test_a_counter_is_that_of_one_compile():
    report = counted(counter("unbind_stack_pass", 1), modes="inductor-static-v2")
    assert report.ok, report


def test_a_pass_that_is_off_or_no_longer_fires():
    message = only_failure(counted(counter("unbind_stack_pass", 1), ()), "expectation")
    assert "it is 0" in message and "off unless pre_grad_fusion_options has" in message
    report = counted(counter("unbind_stack_pass", 1), program=split_cat.normalization)
    assert "normalization_pass (1)" in only_failure(report, "expectation")
    assert "it is 1" in only_failure(counted(counter("unbind_stack_pass", 0)), "expectation")


def test_a_misspelt_counter_is_not_zero():
    message = only_failure(counted(counter("unbind_stak_pass", 0)), "expectation")
    assert "no such counter. Did you mean 'unbind_stack_pass'?" in message
    report = counted(counter("split_cat_pass", 0, modes="aot_eager"), modes="aot_eager-static-v2")
    assert all("Inductor does not run" in failure.message for failure in report.failures)
    assert not report.ok


@pytest.mark.parametrize("times", [0, 1])
def test_a_counter_of_the_users_own(times):
    def counts(graph):
        if times:
            torch._dynamo.utils.counters["inductor"]["my_fusion"] += 1

    report = fused_by(counts, expect=counter("my_fusion", times))
    assert report.ok, report


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: calls(fusion.add, 1, at="after"), "Did you mean 'after_pass'"),
        (lambda: calls(print, 1), "a function of torch"),
        (lambda: counter(3, 1), "takes a name"),
        (lambda: matches(-1), "0 or more"),
    ],
)
def test_mistakes(make, text):
    with pytest.raises(DeclarationError, match=text):
        make()


def test_zero_calls_of_an_op_that_no_pass_ever_sees():
    silu, config = torch.nn.functional.silu, {POST: lambda graph: None}
    report = check(
        lambda x: silu(x), split_cat.inputs, modes=V2, inductor_config=config, expect=calls(silu, 0)
    )
    assert "torch takes it apart before your pass runs" in only_failure(report, "expectation")


THREE_FOR_ONE = """
from torch._inductor.pattern_matcher import PatternMatcherPass, fwd_only, register_replacement

@op("(Tensor x) -> Tensor", fake=torch.empty_like)
def sine_of_erf(x):
    return x.erf().sin()

@op("(Tensor x) -> Tensor", fake=torch.empty_like)
def cosine_of_tanh(x):
    return x.tanh().cos()

LOST = lambda x: x.erf().sin(), lambda x: sine_of_erf(x)
GAINED = lambda x: x.tanh().cos(), lambda x: cosine_of_tanh(x)
patterns = PatternMatcherPass()
register_replacement(*LOST, [torch.empty(4)], fwd_only, patterns)

class Odd(torch.nn.Module):
    def forward(self, x):
        return x.erf().sin()

@case(
    inputs=vector, modes="inductor-static-v2-default",
    inductor_config={"post_grad_custom_post_pass": patterns.apply},
)
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.odd = Odd()

    def forward(self, x):
        return self.odd(x).tanh().cos().tanh().cos().tanh().cos()
"""


def test_one_fusion_lost_and_three_gained(project):
    project.write("cases/fused.py", THREE_FOR_ONE)
    project.run("--update-goldens").assert_outcomes(passed=1)
    project.edit("cases/fused.py", "(*LOST", "(*GAINED")
    said = ["*puts in *sine_of_erf 0 times, not 1", "*at cases/fused.py:* in odd: *"]
    said += ["*Why its patterns match no more:", "*also puts in *cosine_of_tanh 3 times, not 0."]
    project.run("--update-goldens").stdout.fnmatch_lines(said)
    result = project.run("--harness-report=report.md")
    result.stdout.fnmatch_lines([" 1. [[]cost[]] lost fusion: `*sine_of_erf`: 2 graphs in 1 case"])
    result.stdout.no_fnmatch_line(" 2. *")
    lines = (project.root / "report.md").read_text().splitlines()
    assert [line.count("`") for line in lines if line.startswith("### 1.")] == [2]

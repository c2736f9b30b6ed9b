"""For each rule of an op's contract, the lines of plain torch that fail where it is broken.

They use `fn`, which calls the op with its tensors, and `make_inputs`, which makes those.
"""

from collections.abc import Iterator, Sequence

from harness._torch.compiler.plain_source import FAKE_MODE_SOURCE
from harness.checks.contracts import rules
from harness.diagnose.reproducer.script import bounds_source
from harness.model.findings import Finding

_TENSORS = """\
def tensors(value):
    if isinstance(value, (list, tuple)):
        return [tensor for each in value for tensor in tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []
"""
_GRADIENTS = """\
def gradients(cotangent):
    args = make_inputs()
    roots = [each for each in tensors(fn(*args)) if each.requires_grad]
    leaves = [each for each in args if each.requires_grad]
    torch.manual_seed(1)
    return torch.autograd.grad(roots, leaves, [cotangent(x) for x in roots], allow_unused=True)
"""
_CLOSE = "torch.testing.assert_close({}, {}, equal_nan=True, check_stride=False{})"
_EXACT, _NEAR = ", rtol=0, atol=0", ", rtol=1e-2, atol=1e-3"
_FAKE = f"""\
def described(x):
    return x.shape, x.dtype, [step for size, step in zip(x.shape, x.stride()) if size > 1]

real = [described(each) for each in tensors(fn(*make_inputs()))]
{FAKE_MODE_SOURCE}
    fake = [described(each) for each in tensors(fn(*make_inputs()))]
assert fake == real, f'fake: {{fake}}, real: {{real}}'"""
_STRAY = """\
args, buffers = make_inputs(), []
for index, each in enumerate(args):
    buffers.append(each.new_full((each.untyped_storage().nbytes() + 8192,), 7))
    args[index] = buffers[-1].as_strided(each.shape, each.stride(), 4096).copy_(each.detach())
fn(*args)
for each, buffer in zip(args, buffers):
    each.fill_(7)
    assert (buffer == buffer.new_full((), 7)).all(), 'memory outside an argument was written'"""
_UNWRITTEN = """\
plain = tensors(fn(*make_inputs()))
torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty now gives NaN.
for one, other in zip(plain, tensors(fn(*make_inputs()))):
    assert not (other.isnan() & ~one.isnan()).any(), 'a result holds unwritten memory'"""
_LAST = """\
args = make_inputs()
for each in args:
    if each.is_floating_point():
        each.detach()[(-1,) * each.dim()] = float('nan')
results = [each for each in tensors(fn(*args)) if each.is_floating_point()]
assert not results or any(each.isnan().any() for each in results), 'the last element is ignored'"""
_WRITTEN_LAST = """\
args = make_inputs()
fn(*args)
last = lambda tensors: [each[(-1,) * each.dim()].item() for each in tensors]
assert last(args) != last(make_inputs()), 'the last element is not written'"""
_GRADCHECK = """\
args = [x.detach().{0}.requires_grad_() if x.requires_grad else x for x in make_inputs()]
differentiable = lambda *args: [x for x in tensors(fn(*args)) if x.is_floating_point()]
assert torch.autograd.gradcheck(differentiable, args, raise_exception=False, {1})"""
_COTANGENTS = """\
for strided in (
    lambda x: torch.rand_like(x).flatten()[0].expand_as(x),
    lambda x: torch.rand(*x.shape, 2).to(x)[..., 1],
):
    dense = gradients(lambda x: strided(x).contiguous())
    """ + _CLOSE.format("gradients(strided)", "dense", _NEAR)
_INCOMING = """\
given = []
gradients(lambda x: given.append(torch.ones_like(x)) or given[-1])
assert all((each == 1).all() for each in given), 'the incoming gradient was overwritten'"""
_TWICE = """\
args = make_inputs()
total = sum(each.sum() for each in tensors(fn(*args)) if each.requires_grad)
leaves = [each for each in args if each.requires_grad]
first = [x.clone() for x in torch.autograd.grad(total, leaves, retain_graph=True)]
""" + _CLOSE.format("list(torch.autograd.grad(total, leaves))", "first", _NEAR)
_VMAP = """\
batch = [torch.stack([each, each.flip(0)]).detach() for each in make_inputs()]
loop = [tensors(fn(*(each[index] for each in batch))) for index in range(2)]
expected = [torch.stack(each) for each in zip(*loop)]
""" + _CLOSE.format("tensors(torch.vmap(fn)(*batch))", "expected", _NEAR)
_ALIAS = """\
args = make_inputs()
memory = [each.untyped_storage().data_ptr() for each in tensors(fn(*args))]
given = {each.untyped_storage().data_ptr() for each in args}
assert len(set(memory) - given) == len(memory), 'a result shares its memory'"""
_RESHAPE = """\
args = make_inputs()
before = [(each.shape, each.stride(), each.data_ptr()) for each in args]
fn(*args)
assert [(each.shape, each.stride(), each.data_ptr()) for each in args] == before"""
_COMPILE = "torch.compile(fn, backend='aot_eager', fullgraph=True)(*make_inputs())"
_BACKWARD = "assert all(x is not None for x in gradients(torch.rand_like)), 'no gradient'"
_BY_RULE: dict[str, Sequence[str]] = {
    rules.FAKE_LIES: [_FAKE],
    rules.STRAY_WRITE: [_STRAY],
    rules.UNDECLARED_ALIAS: [_ALIAS],
    rules.RESHAPE: [_RESHAPE],
    rules.DEATH: ["fn(*make_inputs())"],
    rules.GARBAGE: [_UNWRITTEN],
    rules.TAIL: [_UNWRITTEN, _LAST, _WRITTEN_LAST],
    rules.DERIVATIVE: [
        _GRADCHECK.format("double()", "fast_mode=True"),
        _GRADCHECK.format("float()", "eps=1e-2, atol=5e-2, rtol=5e-2"),
    ],
    rules.COTANGENT: [_COTANGENTS],
    rules.INCOMING: [_INCOMING],
    rules.SAVED: [_TWICE],
    rules.VMAP: [_VMAP],
    rules.NO_FORMULA: [_BACKWARD],
    rules.BACKWARD_RAISES: [_BACKWARD],
    **dict.fromkeys([rules.NO_FAKE, rules.FAKE_REFUSES], (_FAKE,)),
    **dict.fromkeys(
        ["mutated_non_tensor", "idle_alias_mark", "returns_view", "self_by_name"], (_COMPILE,)
    ),
    **dict.fromkeys(["returns_mutated_argument", "returns_non_tensor"], (_COMPILE,)),
}
# With these, the fault is an exception, and no assertion.
_RAISING, _FAKE_RAISES = (_COMPILE, _BACKWARD), (rules.NO_FAKE, rules.FAKE_REFUSES)
GRADIENT_RULES = (
    *(rules.DERIVATIVE, rules.COTANGENT, rules.INCOMING, rules.SAVED),
    *(rules.NO_FORMULA, rules.BACKWARD_RAISES),
)


def checks_for(finding: Finding, read: list[int]) -> Iterator[tuple[str, bool]]:
    """Yields scripts' ends, each with whether any exception of it shows the fault.

    `read` are the places of the arguments that the op says it only reads.
    """
    checks = _BY_RULE.get(finding.code, [])
    bounds = f", {bounds_source(finding)}" if any(finding.bounds) else _NEAR
    if finding.code == rules.UNDECLARED_WRITE:
        sides = (f"[{each}[index] for index in {read}]" for each in ("args", "make_inputs()"))
        checks = ["args = make_inputs()\nfn(*args)\n" + _CLOSE.format(*sides, _EXACT)]
    elif finding.code in (rules.LAYOUT, rules.REFERENCE):
        is_layout = finding.code == rules.LAYOUT
        plain = "[each.detach().contiguous().clone() for each in make_inputs()]"
        other, made = ("fn", plain) if is_layout else ("fn_of_reference", "make_inputs()")
        lines = f"args, others = make_inputs(), {made}\n"
        sides = (f"tensors([{f}(*{x}), {x}])" for f, x in (("fn", "args"), (other, "others")))
        checks = [lines + _CLOSE.format(*sides, bounds)]
        if not is_layout:
            swapped = "ours = gradients(torch.rand_like)\nfn = fn_of_reference\n"
            checks.append(swapped + _CLOSE.format("ours", "gradients(torch.rand_like)", bounds))
    for check in checks:
        helpers = [_TENSORS] if "tensors(" in check or "gradients(" in check else []
        helpers += [_GRADIENTS] if "gradients(" in check else []
        may_raise = check in _RAISING or finding.subject == "raises"
        yield "\n".join([*helpers, check]), may_raise or finding.code in _FAKE_RAISES

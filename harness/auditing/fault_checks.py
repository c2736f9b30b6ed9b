"""For each rule of an op's contract, the lines of plain torch that fail where it is broken.

They use `fn`, which calls the op with its tensors, and `make_inputs`, which makes those.
"""

from collections.abc import Iterator, Sequence

from harness._torch.compiler.plain_source import FAKE_MODE_SOURCE
from harness.capture.frozen_call import FrozenCall, argument_of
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
_RACE = """\
def results():
    args = make_inputs()
    return [each.detach() for each in tensors([fn(*args), args])]

first = results()
for _ in range(2000):
    """ + _CLOSE.format("results()", "first", _NEAR)
_NAN = """\
wide = [x.detach().double() if x.is_floating_point() else x for x in make_inputs()]
args = make_inputs()
for one, other in zip(tensors([fn(*args), args]), tensors([fn(*wide), wide])):
    assert not (one.isnan() & other.isfinite()).any(), 'NaN, where float64 gives a number'"""
_GUARDED = """\
import ctypes, mmap

def before_guard_page(x):
    size = x.untyped_storage().nbytes()
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, end + (1 << 20)), dtype=torch.uint8)
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + end), 1 << 20, 0)
    storage = memory.untyped_storage()[end - size : end].copy_(x.untyped_storage())
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

fn(*map(before_guard_page, make_inputs()))"""
_FAR = """\
import mmap

def far_apart(x):
    strides = [2**31 // (len(x) - 1) + 64, *x[0].contiguous().stride()]
    size = (strides[0] * len(x) + 2**31) * x.element_size()
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    whole = torch.frombuffer(memory, dtype=x.dtype, offset=2**31 * x.element_size())
    return whole.as_strided(x.shape, strides).copy_(x)

args, others = make_inputs(), make_inputs()
args[{0}] = far_apart(args[{0}])
sides = [[x.contiguous() for x in tensors([fn(*each), each])] for each in (args, others)]
""" + _CLOSE.format("sides[0]", "sides[1]", _NEAR)
_MISREAD = """\
args, others = make_inputs(), make_inputs()
others[{0}] = others[{0}].to({1})
""" + _CLOSE.format(
    "tensors(fn(*args))", "tensors(fn(*others))", ", rtol=0.1, atol=0.1, check_dtype=False"
)
_COMPILE = "torch.compile(fn, backend='aot_eager', fullgraph=True)(*make_inputs())"
_BACKWARD = "assert all(x is not None for x in gradients(torch.rand_like)), 'no gradient'"
_BY_RULE: dict[str, Sequence[str]] = {
    rules.FAKE_LIES: [_FAKE],
    rules.STRAY_WRITE: [_STRAY],
    rules.UNDECLARED_ALIAS: [_ALIAS],
    rules.RESHAPE: [_RESHAPE],
    rules.DEATH: ["fn(*make_inputs())"],
    rules.STRAY_READ: [_GUARDED],
    rules.RACE: [_RACE],
    rules.NAN: [_NAN],
    rules.GARBAGE: [_UNWRITTEN],
    rules.TAIL: [_UNWRITTEN],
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


def checks_for(finding: Finding, call: FrozenCall, given: FrozenCall) -> Iterator[tuple[str, bool]]:
    """Yields scripts' ends, each with whether any exception of it shows the fault."""
    read = [at for at, path in enumerate(call.views) if path not in call.mutated]
    named = [(at, x) for at, x in enumerate(call.views) if argument_of(x) == finding.subject]
    checks = _BY_RULE.get(finding.code, [])
    bounds = f", {bounds_source(finding)}" if any(finding.bounds) else _NEAR
    if finding.code == rules.UNDECLARED_WRITE:
        sides = (f"[{each}[index] for index in {read}]" for each in ("args", "make_inputs()"))
        checks = ["args = make_inputs()\nfn(*args)\n" + _CLOSE.format(*sides, _EXACT)]
    elif finding.code == rules.LARGE_OFFSET:
        checks = [_FAR.format(at) for at, _ in named]
    elif finding.code == rules.MISREAD:
        checks = [_MISREAD.format(at, given.views[path].dtype) for at, path in named]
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

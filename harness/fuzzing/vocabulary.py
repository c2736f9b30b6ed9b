"""The forms that programs are made of. In each list the plainest come first, for shrinking.

No form names a shape, so a program still means something when its inputs shrink. Every one is exact
on whole numbers.
"""

from harness._torch.ops.library import FOREACH
from harness.fuzzing.syntax import Form


def _forms(**templates: list[str]) -> list[Form]:
    return [Form(kind, template) for kind, each in templates.items() for template in each]


VIEWS = _forms(
    part=[
        *("{0}[1:]", "{0}[0]", "{0}[1]", "{0}[:2]", "{0}[:]", "{0}[..., 1:]", "{0}[..., 1]"),
        *("{0}[::2]", "{0}[-1]", "{0}.narrow(-1, 1, 1)", "{0}.split(2, -1)[0]"),
        *("{0}.chunk(2, -1)[1]", "{0}.unbind()[1]", "{0}.diagonal()", "{0}.unfold(0, 2, 1)"),
        *("{0}.unfold(-1, 2, 2)",),
    ],
    transpose=["{0}.transpose(0, -1)", "{0}.t()"],
    reshape=["{0}.view(-1)", "{0}[None]", "{0}.reshape(-1)", "{0}.reshape(2, -1)", "{0}.squeeze()"],
    detach=["{0}.detach()"],
    expand=["{0}.expand(2, -1)", "{0}.expand(2, -1, -1)"],
    dtype_view=["{0}.view(torch.int32)", "{0}.view(torch.float32)"],
    as_strided=["{0}.as_strided((2,), (2,))", "{0}.as_strided((2, 2), (1, 2))"],
)
# A compiler may drop these, though in eager most give new memory.
COPIES = _forms(
    copy=["{0}.clone()", "{0}.contiguous()", "({0} + 0)", "({0} * 1)", "torch.cat([{0}])"]
)
COMPUTED = _forms(
    computed=["({0} * 2)", "({0} + 1)", "torch.full_like({0}, 7)"],
    moved=["{0}.flip(0)", "{0}.roll(1, 0)", "torch.cat([{0}, {0}])"],
)
STEPS = [*VIEWS, *COPIES, *COMPUTED]

NAMING = Form("name", "{0}")
_INDEX = "torch.tensor([1, 0], device={0}.device)"
# These write to `{0}`.
WRITES = _forms(
    write=[
        *("{0}.add_(1)", "{0}.fill_(7)", "{0}.copy_({1})", "{0}.add_({1})", "{0}.mul_(2)"),
        *("{0}[1:] = {1}[:-1]", "{0}.masked_fill_({1} > 5, 9)", "torch.add({1}, 1, out={0})"),
    ],
    foreach=[f"{FOREACH}add_([{{0}}], [{{1}}])", f"{FOREACH}copy_([{{0}}], [{{1}}])"],
    index=[
        f"{{0}}[{_INDEX}] = {{1}}[:2]",
        f"{{0}}.index_add_(0, {_INDEX}, {{1}}[:2])",
        f"{{0}}.index_fill_(0, {_INDEX}, 9)",
    ],
)
# These give a new tensor, which Inductor may try to compute in place.
COMBINATIONS = _forms(
    computed=["{0} + {1}", "torch.cat([{0}, {1}])"],
    scatter=[
        "{0}.slice_scatter({1}[1:], start=1)",
        "{0}.select_scatter({1}[0], 0, 1)",
        "{0}.diagonal_scatter({1}.diagonal())",
    ],
    index=[
        f"{{0}}.index_put(({_INDEX},), {{1}}[:2])",
        f"{{0}}.index_add(0, {_INDEX}, {{1}}[:2])",
        f"{{0}}.index_copy(0, {_INDEX}, {{1}}[:2])",
    ],
)
# Their backward passes read an operand, which the compiler must keep from later writes.
PRODUCTS = _forms(product=["{0} * {1}", "torch.where({0} > 5, {0}, {1})", "{0}.relu() * {1}"])


def arity(form: Form) -> int:
    return 1 + ("{1}" in form.template)

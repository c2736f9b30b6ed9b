"""The Hypothesis strategy for schemas."""

import string

from hypothesis import strategies as st

from harness.fuzzing.signatures import Signature

# `!` stands for a mark of mutation. A form that is listed twice is drawn twice as often.
_WRITTEN = (*["Tensor!"] * 6, *["Tensor![]"] * 3, "Tensor!?", "Tensor![]?", "Tensor[]!")
_READ = (*["Tensor"] * 5, "Tensor[]", "Tensor?", "Tensor[]?", "Tensor?[]")
# With the default that each may have.
_OTHERS = {
    **{"int": "2", "SymInt": "1", "SymInt[]": "[1, 2]", "float": "0.5", "bool": "False"},
    **{"str": "'a'", "ScalarType": "float", "int?": "None", "int[]": "[]", "ScalarType?": "None"},
}
_AWKWARD_NAMES = ("out", "self", "input", "args", "kwargs", "from")
_RETURNS = (*["()"] * 5, *["Tensor"] * 3, "(Tensor, Tensor)", "(Tensor, Tensor, Tensor)")
_LIST_RETURNS = ("Tensor[]", "(Tensor, Tensor[])")
_OBSTACLES = ("aliased return", "list return", "number return", "mutated number")


def sometimes(one_in: int) -> st.SearchStrategy[bool]:
    return st.sampled_from([False] * (one_in - 1) + [True])


@st.composite
def schemas(draw: st.DrawFn, *, functionalizable: bool | None = True) -> str:
    """Draws schemas. `functionalizable=False` gives those that torch refuses, and None both."""
    is_sound = draw(st.booleans()) if functionalizable is None else functionalizable
    written = draw(st.sampled_from([1, 1, 1, 1, 2, 2, 2, 3, *([0] if is_sound else [])]))
    types = [draw(st.sampled_from(_WRITTEN)) for _ in range(written)]
    types += [draw(st.sampled_from(_READ)) for _ in range(draw(st.sampled_from([0, 1, 0, 1, 2])))]
    types = types or ["Tensor"]
    types += [
        draw(st.sampled_from([*_OTHERS])) for _ in range(draw(st.sampled_from([0, 0, 0, 1, 2])))
    ]
    returns = draw(
        st.sampled_from(_RETURNS if written else ("Tensor", *_RETURNS[-2:], *_LIST_RETURNS))
    )
    obstacle = "" if is_sound else draw(st.sampled_from(_OBSTACLES))
    if obstacle == "aliased return":
        types[0], returns = "Tensor(z!)", "Tensor(z!)"
    elif obstacle == "mutated number":
        types.append("int!?")
    elif obstacle:
        returns = draw(st.sampled_from(_LIST_RETURNS if obstacle == "list return" else ("int",)))

    unused, arguments = list(_AWKWARD_NAMES), []
    for letter, form in zip(string.ascii_lowercase, draw(st.permutations(types)), strict=False):
        if "(" not in form and ("[]!" in form or not draw(sometimes(3))):
            form = form.replace("!", f"({letter}!)")
        is_awkward = draw(sometimes(12)) and bool(unused)
        name = unused.pop(draw(st.sampled_from(range(len(unused))))) if is_awkward else letter
        arguments.append(f"{form} {name}")
    positional = len(arguments) - draw(sometimes(5))
    for index in reversed(range(len(arguments))):  # Only the last ones can have defaults.
        form = arguments[index].partition(" ")[0]
        default = "None" if form.endswith("?") else _OTHERS.get(form)
        if default is None or not draw(st.booleans()):
            break
        arguments[index] += f"={default}"
    return str(Signature(tuple(arguments), positional, returns))

"""Gives a program short names, and writes a value that is used once where it is used."""

import builtins
import itertools
import keyword
import operator
import re
from collections import Counter
from dataclasses import replace

import torch

from harness.diagnose.shrinking.inputs import TensorInput
from harness.diagnose.shrinking.program import FACTORY, FUNCTION, Program
from harness.diagnose.shrinking.statement import Statement

_WIDTH = 72  # Of a statement, without its indentation.
_LONGEST_NAME = 14
_NAMES = "xyzabcdeghuvw"


def tidied(program: Program) -> Program:
    program = _renamed(_inlined(_renamed(program)))
    *others, last = program.statements or [Statement("pass")]
    if last.value and last.sets == list(program.returned) and not last.contexts:
        return replace(program, statements=others, returned=[last.value])
    return program


def _renamed(program: Program) -> Program:
    made = [name for each in program.statements for name in each.sets]
    declared = any(x.text.startswith("global ") or "\n" in x.text for x in program.statements)
    if declared:  # It is the user's own text, with their names.
        return program
    used = [name for each in program.statements for name in each.reads]
    parameters = [x for x in dict.fromkeys([*used, *program.parameters]) if x in program.parameters]
    own = dict.fromkeys([*parameters, *made])
    read = {name for each in program.statements for name in each.reads}
    taken = {FUNCTION, FACTORY, "torch", "results", *(read - own.keys())}
    # Dynamo calls a value after its op, unless the user has named it.
    homes = builtins, operator, torch, torch.Tensor, torch.nn.functional
    of_ops = {each.op.rpartition(".")[2].strip("_") for each in program.statements} | {"arg"}
    names = {}
    for name in own:
        stem = re.sub(r"^l_|(_\d+)*_*$", "", name.lower())
        stem = stem if len(stem) <= _LONGEST_NAME else stem.rpartition("_")[2]
        is_telling = stem.isidentifier() and stem not in of_ops
        is_telling = is_telling and not any(hasattr(each, stem) for each in homes)
        wanted = [stem] if is_telling and not keyword.iskeyword(stem) else []
        numbered = (f"x{number}" for number in itertools.count(2))
        names[name] = next(x for x in itertools.chain(wanted, _NAMES, numbered) if x not in taken)
        taken.add(names[name])
    bases = dict.fromkeys(x.base for _, _, x in program.tensors if x.base)
    free = (
        x for x in (f"memory{n if n > 1 else ''}" for n in itertools.count(1)) if x not in taken
    )
    names |= dict(zip(bases, free, strict=False))
    calls = [
        {
            names[k]: replace(v, base=names.get(v.base, "")) if isinstance(v, TensorInput) else v
            for k, v in ((name, call[name]) for name in names if name in call)
        }
        for call in program.calls
    ]
    return replace(
        program,
        statements=[each.substituted(names) for each in program.statements],
        parameters=[names[each] for each in parameters],
        returned=[names.get(each, each) for each in program.returned],
        calls=calls,
    )


def _inlined(program: Program) -> Program:
    reads = Counter([*program.returned, *(x for each in program.statements for x in each.reads)])
    sets = Counter([*program.parameters, *(x for each in program.statements for x in each.sets)])
    done: list[Statement] = []
    for each in program.statements:
        if each.value and not reads[each.sets[0]] and sets[each.sets[0]] == 1:
            each = replace(each, text=each.value)
        while done and done[-1].value and done[-1].contexts == each.contexts:
            name, is_plain = done[-1].sets[0], "\n" not in each.text and "+=" not in each.text
            if not (reads[name] == sets[name] == 1 and name in each.reads and is_plain):
                break
            if re.match(rf"{name}\b", each.text):  # It is what the statement writes.
                break
            if len((merged := each.substituted({name: done[-1].value})).text) > _WIDTH:
                break
            each = merged
            done.pop()
        done.append(each)
    return replace(program, statements=done)

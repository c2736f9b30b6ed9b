"""Writes a traced graph as plain functions, which another process can compile."""

import functools
import re
from keyword import iskeyword

from torch.fx import GraphModule

from harness._torch.compiler.traced_graph import rewritten
from harness._torch.ops.places import PLACE
from harness._torch.triton.launches import as_plain_launch
from harness.graphs.notes import Place
from harness.graphs.placeholders import user_name


def graph_source(module: GraphModule, name: str) -> tuple[str, dict[str, object], dict[str, Place]]:
    """Returns the functions, of which the last has this name, their globals, and lines' places."""
    places: dict[str, Place] = {}
    return *_source(rewritten(module, as_plain_launch), name, places), places


def _source(
    module: GraphModule, name: str, places: dict[str, Place]
) -> tuple[str, dict[str, object]]:
    code = module.graph.python_code("self")
    parts, scope, text = [], dict(code.globals), code.src.strip()
    held = {each.target for each in module.graph.nodes if each.op in ("get_attr", "call_module")}
    for target in sorted(held, key=len, reverse=True):
        value = functools.reduce(getattr, target.split("."), module)
        own = f"{name}_{target.replace('.', '_')}"
        text = text.replace(f"self.{target}", own)
        if isinstance(value, GraphModule):
            source, needed = _source(value, own, places)
            parts.append(source)
            scope |= needed
        else:
            scope[own] = value
    for each in module.graph.find_nodes(op="placeholder"):
        plain = user_name(each.target, ()) or ""
        if plain.isidentifier() and not (iskeyword(plain) or re.search(rf"\b{plain}\b", text)):
            text = re.sub(rf"\b{each.target}\b", plain, text)
    by_name = {each.name: each.meta[PLACE] for each in module.graph.nodes if PLACE in each.meta}
    for line in map(str.strip, text.splitlines()):
        if (place := by_name.get(line.partition(" = ")[0])) and place.file:
            places[line] = place
    text = text.replace("def forward(self, ", f"def {name}(", 1)
    return "\n\n".join([*parts, text.replace("def forward(self", f"def {name}(", 1)]), scope

"""Writes a traced graph as plain functions, which another process can compile."""

import functools
import re
from keyword import iskeyword

from torch.fx import GraphModule

from harness._torch.compiler.traced_graph import rewritten
from harness._torch.triton.launches import as_plain_launch
from harness.graphs.placeholders import user_name


def graph_source(module: GraphModule, name: str) -> tuple[str, dict[str, object]]:
    """Returns the functions, of which the last has this name, and the globals that they need."""
    return _source(rewritten(module, as_plain_launch), name)


def _source(module: GraphModule, name: str) -> tuple[str, dict[str, object]]:
    code = module.graph.python_code("self")
    parts, scope, text = [], dict(code.globals), code.src.strip()
    held = {each.target for each in module.graph.nodes if each.op in ("get_attr", "call_module")}
    for target in sorted(held, key=len, reverse=True):
        value = functools.reduce(getattr, target.split("."), module)
        own = f"{name}_{target.replace('.', '_')}"
        text = text.replace(f"self.{target}", own)
        if isinstance(value, GraphModule):
            source, needed = _source(value, own)
            parts.append(source)
            scope |= needed
        else:
            scope[own] = value
    for each in module.graph.find_nodes(op="placeholder"):
        plain = user_name(each.target, ()) or ""
        if plain.isidentifier() and not (iskeyword(plain) or re.search(rf"\b{plain}\b", text)):
            text = re.sub(rf"\b{each.target}\b", plain, text)
    text = text.replace("def forward(self, ", f"def {name}(", 1)
    return "\n\n".join([*parts, text.replace("def forward(self", f"def {name}(", 1)]), scope

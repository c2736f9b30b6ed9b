"""What a live graph knows and torch's log of it does not say. It travels as the log's last line."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_MARK = "\n# torch-op-harness notes: "


@dataclass(frozen=True)
class Place:
    """Where in the user's code a statement comes from."""

    module: str  # Its path in the model, such as `layers.0.mlp`; empty outside any submodule.
    file: str
    line: int
    code: str


class SizeSource(NamedTuple):
    """What a size symbol is read from."""

    input: str  # As Dynamo's guards spell it, such as `L['x']`.
    query: str  # Such as `.size(0)`; empty if the input is itself the number.


@dataclass
class Notes:
    places: dict[str, Place] = field(default_factory=dict)  # By node.
    constants: dict[str, str] = field(default_factory=dict)  # By node, as an expression.
    sources: dict[str, str] = field(default_factory=dict)  # By input of Dynamo's graph.
    sizes: dict[str, list[SizeSource]] = field(default_factory=dict)  # By symbol.
    subgraphs: dict[str, Notes] = field(default_factory=dict)


def with_notes(log: str, notes: Notes) -> str:
    return log + _MARK + json.dumps(notes, default=vars)


def split_notes(text: str) -> tuple[str, Notes | None]:
    log, mark, data = text.partition(_MARK)
    return log, _from_json(json.loads(data)) if mark else None


def _from_json(data: dict[str, Any]) -> Notes:
    return Notes(
        {node: Place(**each) for node, each in data["places"].items()},
        data["constants"],
        data["sources"],
        {symbol: [SizeSource(*one) for one in each] for symbol, each in data["sizes"].items()},
        {name: _from_json(each) for name, each in data["subgraphs"].items()},
    )

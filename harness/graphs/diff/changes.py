"""How a graph changed, as data."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from harness.graphs.notes import Place

COPY, FUSION, COLLECTIVE = "copy", "fusion", "collective"


@dataclass(frozen=True)
class Edit:
    """One way in which a graph changed."""

    cause: str  # Equal in all graphs that make the same edit.
    exact: str = ""  # With this graph's numbers, where it has any.
    cost: str = ""  # COPY, FUSION or COLLECTIVE.
    has_values: bool = False  # Whether other numbers in `exact` may mean another edit.
    op: str = ""  # That makes the copy, or that was fused.
    size: str = ""  # Of a copy.
    bytes: int | None = None  # Of a copy whose sizes are not symbolic.
    at: tuple[int, ...] = field(default=(), compare=False)  # Its statements in the new graph.
    places: tuple[Place, ...] = ()  # Where those come from.

    @property
    def text(self) -> str:
        return self.exact or self.cause


@dataclass(frozen=True)
class GraphChange:
    stage: str
    before: str
    after: str
    edits: tuple[Edit, ...]

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> GraphChange:
        # Many modes share a graph, and a controller keeps them all.
        texts = (sys.intern(data[key]) for key in ("stage", "before", "after"))
        stage, before, after = texts
        edits = (
            Edit(**{**each, "at": (), "places": tuple(Place(**one) for one in each["places"])})
            for each in data["edits"]
        )
        return cls(stage, before, after, tuple(edits))

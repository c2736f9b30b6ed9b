"""Lays out the distance and the noise at each checkpoint, on a logarithmic axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_MARGIN = 8


@dataclass(frozen=True)
class DepthChart:
    points: list[tuple[float, float, float]]  # x, the distance's y, and the noise's.
    ticks: list[tuple[float, str]]
    width: int = 720
    height: int = 180
    left: int = 44


def depth_chart(depths: Sequence[Mapping[str, Any]]) -> DepthChart:
    """A distance of zero lies on the lowest line."""
    chart = DepthChart([], [])
    shares = [x for each in depths for x in (each["distance"], each["noise"]) if x > 0] or [1]
    low = math.floor(math.log10(min(shares)))
    high = max(math.ceil(math.log10(max(shares))), low + 1)

    def y(share: float) -> float:
        height = (math.log10(share) - low) / (high - low) if share > 0 else 0
        return round(_MARGIN + (1 - height) * (chart.height - 2 * _MARGIN), 1)

    step = (chart.width - chart.left - 2 * _MARGIN) / max(len(depths) - 1, 1)
    for index, each in enumerate(depths):
        x = round(chart.left + _MARGIN + index * step, 1)
        chart.points.append((x, y(each["distance"]), y(each["noise"])))
    for power in range(low, high + 1, 1 + (high - low) // 8):
        chart.ticks.append((y(10.0**power), f"{10.0**power:.0e}"))
    return chart

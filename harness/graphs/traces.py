"""Finds the graphs in a `TORCH_TRACE` file: records of JSON, each with its payload after tabs."""

import json
import re
from collections.abc import Iterable, Iterator

from harness.graphs.saved import CUT_SHORT, SavedGraph

_RECORD = re.compile(r"[VDIWEC]\d{4} \d\d:[\d:.]+ +\d+ \S+:\d+\] (\{\".*)")
_STAGES = {
    "aot_forward_graph": "aot",
    "aot_inference_graph": "aot",
    "aot_backward_graph": "aot_backward",
    "after_post_grad_graph": "post_grad",
    "inductor_post_grad_graph": "post_grad",
}
# A record is named by its first key, or by the name of its artifact.
_KIND = re.compile(r'\{"(?:artifact": \{"name": ")?(\w+)"')


def outside_records(
    lines: Iterable[tuple[int, str]], graphs: list[SavedGraph]
) -> Iterator[tuple[int, str]]:
    """Adds the graphs of a trace's records to `graphs`, and yields all other lines."""
    in_record, graph = False, None
    for number, line in lines:
        if record := _RECORD.match(line):
            in_record, graph = True, _begin(number, record[1])
            graphs += [graph] if graph else []
        elif not (in_record and (line.startswith("\t") or line.isspace())):
            in_record = False
            yield number, line.removeprefix("\t")
        elif graph:
            graph.add(line[1:].rstrip())


def _begin(number: int, record: str) -> SavedGraph | None:
    kind = _KIND.match(record)
    if not (stage := _STAGES.get(kind[1] if kind else "")):
        return None
    try:
        data = json.loads(record)
    except (ValueError, RecursionError):
        return SavedGraph(number, stage=stage, damage=CUT_SHORT)
    rank = data["rank"] if isinstance(data.get("rank"), int) else None
    compile_id = f"{data.get('frame_id')}/{data.get('frame_compile_id')}"
    return SavedGraph(number, rank, compile_id, stage, is_marked=True, is_delimited=True)

"""Compares where tensors lie: their metadata, and which of them share memory."""

from collections.abc import Iterator

from harness.compare.snapshot import Call, Snapshot, View
from harness.model.findings import Finding


def label(path: str, call: Call) -> str:
    return (
        f"`{path}`"
        if path in call.outputs or path in call.hidden or path in call.captured
        else f"argument `{path}`"
    )


def metadata_differences(eager: View, compiled: View) -> Iterator[tuple[str, object, object]]:
    """The name of each part that differs, with both values."""
    if eager.shape != compiled.shape:
        yield "shape", list(eager.shape), list(compiled.shape)
    elif _significant_strides(eager) != _significant_strides(compiled):
        yield "strides", list(eager.strides), list(compiled.strides)
    if eager.dtype != compiled.dtype:
        yield "dtype", eager.dtype, compiled.dtype
    if eager.device != compiled.device:
        yield "device", eager.device, compiled.device


def _significant_strides(view: View) -> list[int]:
    """The strides that reach an element. That of a dimension of size 1 does not."""
    pairs = zip(view.shape, view.strides, strict=True)
    return [] if view.is_empty else [stride for size, stride in pairs if size > 1]


def aliasing_differences(eager: Call, compiled: Call) -> Iterator[Finding]:
    theirs = compiled.after.views
    paths = [
        path
        for path, view in eager.after.views.items()
        if path in theirs and not (view.is_empty or theirs[path].is_empty or path in eager.hidden)
    ]
    expected, actual = _anchors(eager.after, paths), _anchors(compiled.after, paths)
    for path in paths:
        if expected[path] != actual[path]:
            text = (
                f"{label(path, eager)} {_relation(path, *expected[path])} in eager, "
                f"but {_relation(path, *actual[path])} compiled"
            )
            partner = expected[path][0] if expected[path][0] != path else actual[path][0]
            yield Finding("aliasing", "sharing", text, subject=path, partner=partner)
    for path in sorted(eager.recycled ^ compiled.recycled):
        where = "only in eager" if path in eager.recycled else "compiled, but not in eager"
        text = f"`{path}` shares memory with a result of an earlier call {where}"
        yield Finding("aliasing", "recycled", text, subject=path)


def _anchors(snapshot: Snapshot, paths: list[str]) -> dict[str, tuple[str, int]]:
    """For each path, the first one in the same storage and the distance from it in bytes."""
    views = snapshot.views
    first: dict[int, str] = {}
    anchors = {}
    for path in paths:
        anchor = first.setdefault(views[path].storage, path)
        anchors[path] = anchor, views[path].byte_offset - views[anchor].byte_offset
    return anchors


def _relation(path: str, anchor: str, distance: int) -> str:
    if anchor == path:
        return "has memory of its own"
    return f"shares memory with `{anchor}`" + (f" ({distance:+} bytes)" if distance else "")

"""Compares where tensors lie: their metadata, and which of them share memory."""

from __future__ import annotations

from collections.abc import Iterator

from harness.compare.snapshot import Call, Snapshot, View


def label(path: str, call: Call) -> str:
    return f"`{path}`" if path in call.outputs else f"argument `{path}`"


def metadata_differences(eager: View, compiled: View) -> Iterator[str]:
    if eager.shape != compiled.shape:
        yield f"shape {list(eager.shape)} in eager, {list(compiled.shape)} compiled"
    elif _significant_strides(eager) != _significant_strides(compiled):
        yield f"strides {list(eager.strides)} in eager, {list(compiled.strides)} compiled"
    if eager.dtype != compiled.dtype:
        yield f"dtype {eager.dtype} in eager, {compiled.dtype} compiled"
    if eager.device != compiled.device:
        yield f"device {eager.device} in eager, {compiled.device} compiled"


def _significant_strides(view: View) -> list[int]:
    """The stride of a dimension of size 1 reaches no element."""
    pairs = zip(view.shape, view.strides, strict=True)
    return [] if view.is_empty else [stride for size, stride in pairs if size > 1]


def aliasing_differences(eager: Call, compiled: Call) -> Iterator[tuple[str, str, str]]:
    """Yields a path, the one that it shares memory with on either side, and what differs."""
    theirs = compiled.after.views
    paths = [
        path
        for path, view in eager.after.views.items()
        if path in theirs and not (view.is_empty or theirs[path].is_empty)
    ]
    expected, actual = _anchors(eager.after, paths), _anchors(compiled.after, paths)
    for path in paths:
        if expected[path] != actual[path]:
            text = (
                f"{label(path, eager)} {_relation(path, *expected[path])} in eager, "
                f"but {_relation(path, *actual[path])} compiled"
            )
            yield path, expected[path][0] if expected[path][0] != path else actual[path][0], text
    for path in sorted(eager.recycled ^ compiled.recycled):
        where = "only in eager" if path in eager.recycled else "compiled, but not in eager"
        yield path, "", f"`{path}` shares memory with a result of an earlier call {where}"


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

"""One case's expected graphs, by stage, mode and torch version."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from harness.model.modes import Mode
from harness.model.stages import STAGES

Version = tuple[int, int]
ALWAYS: Version = (0, 0)
NO_GRAPH = "(no graph)"
FORMAT = 2
IN_FORMAT_1 = "(in format 1)\n"  # Begins a text that a migration has kept as it was.


@dataclass
class Golden:
    # The versions that have changed this golden. An update by one leaves the others' graphs alone.
    versions: set[Version] = field(default_factory=set)
    # Each text holds from its version on; an empty one says that the stage logs no graph.
    # Modes are spelled out, so that a golden can be read without knowing its runners.
    histories: dict[tuple[str, Mode], dict[Version, str]] = field(default_factory=dict)
    # What differs on another device or rank. There, an empty text says that the CPU's serves.
    devices: dict[str, Golden] = field(default_factory=dict)
    format: int = FORMAT

    @property
    def is_empty(self) -> bool:
        return not self.histories and all(each.is_empty for each in self.devices.values())

    def graphs(self, mode: Mode, version: Version, device: str = "cpu") -> dict[str, str]:
        """The expected text by stage; empty if the mode was never recorded."""
        mode = mode.spelled_out()
        own = self.devices[device].graphs(mode, version) if device in self.devices else {}
        if own:
            merged = self.graphs(mode, version) | own
            return {stage: text for stage, text in merged.items() if text != NO_GRAPH}
        texts = {stage: self._text(stage, mode, version) for stage in STAGES}
        return {stage: text for stage, text in texts.items() if text}

    def _text(self, stage: str, mode: Mode, version: Version) -> str:
        history = self.histories.get((stage, mode), {})
        return history.get(max((v for v in history if v <= version), default=ALWAYS), "")

    def record(
        self, mode: Mode, version: Version, graphs: Mapping[str, str], device: str = "cpu"
    ) -> bool:
        """Records the graphs, for this device alone. Returns whether anything changed."""
        mode = mode.spelled_out()
        if device != "cpu":
            shared = self.graphs(mode, version)
            own = {
                stage: graphs.get(stage, NO_GRAPH)
                for stage in STAGES
                if graphs.get(stage) != shared.get(stage)
            }
            return self.devices.setdefault(device, Golden()).record(mode, version, own)
        if self.graphs(mode, version) == graphs:
            return False
        is_new = not any((stage, mode) in self.histories for stage in STAGES)
        self.versions.add(version)
        for stage in STAGES:
            others = set() if is_new else self.versions | set(self.histories.get((stage, mode), ()))
            texts = {each: self._text(stage, mode, each) for each in others - {ALWAYS}}
            texts[version] = graphs.get(stage, "")
            self.histories[stage, mode] = _changes_only(texts)
            if not self.histories[stage, mode]:
                del self.histories[stage, mode]
        return True

    def keep_only(self, modes: Collection[Mode], device: str = "cpu") -> set[Mode]:
        """Drops all other modes, and returns them."""
        modes = {mode.spelled_out() for mode in modes}
        if device != "cpu":
            return self.devices.get(device, Golden()).keep_only(modes)
        dropped = {mode for _, mode in self.histories if mode not in modes}
        self.histories = {key: each for key, each in self.histories.items() if key[1] in modes}
        return dropped

    def keep_versions(self, oldest: Version | None, newest: Version | None) -> bool:
        """Drops the versions outside the range. Returns whether anything changed."""

        def nearest_kept(version: Version) -> Version:
            version = max(version, oldest or version)
            return min(version, newest or version)

        before = self.versions, self.histories
        self.versions = set(map(nearest_kept, self.versions))
        histories = {
            key: _changes_only({v: self._text(*key, v) for v in map(nearest_kept, {ALWAYS, *each})})
            for key, each in self.histories.items()
        }
        self.histories = {key: each for key, each in histories.items() if each}
        on_devices = [each.keep_versions(oldest, newest) for each in self.devices.values()]
        return before != (self.versions, self.histories) or any(on_devices)


def _changes_only(texts: Mapping[Version, str]) -> dict[Version, str]:
    history = {}
    previous = ""
    for index, version in enumerate(sorted(texts)):
        if texts[version] != previous:
            history[version if index else ALWAYS] = previous = texts[version]
    return history


def format_version(version: Version) -> str:
    return "{}.{}".format(*version)

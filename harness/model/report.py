"""What `check` and `audit` return."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.model.findings import Failure, label_prefix
from harness.model.modes import EAGER, Mode, describe
from harness.model.unchecked import Unchecked, count_by_cause

# How Triton kernels ran on the CPU, and what the user is told of it.
INTERPRETED, REPLAYED = "interpreted", "replayed"
TRITON_NOTES = {
    INTERPRETED: "Triton kernels ran under Triton's interpreter, on the CPU.",
    REPLAYED: "This is a replay of the post-grad graph, with Triton's interpreter. Inductor made "
    "no code.",
}
COMPILED_PROGRAMS, ONLY_IN_EAGER = "the compiled programs", "the audit's mode is eager"
VARIANTS_HEADING = "torch miscompiles later calls that differ"


@dataclass(repr=False)
class Report:
    """What `check` found. The dictionaries are keyed by mode name."""

    modes: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    known: list[Failure] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)
    graphs: dict[str, dict[str, str]] = field(default_factory=dict)
    logs: dict[str, str] = field(default_factory=dict)
    device: str = "cpu"
    replayed: list[str] = field(default_factory=list)  # Inductor made no code for these.
    not_run: dict[str, str] = field(default_factory=dict)  # With the reason.
    unchecked: list[Unchecked] = field(default_factory=list)
    # torch's own, in calls that the harness has made up. They are failures too if it was strict.
    torch_faults: list[Failure] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether nothing failed. A report in which no mode could run is no pass."""
        return not self.failures and (not self.not_run or bool(self.graphs))

    def __bool__(self) -> bool:
        # Otherwise `assert check(...)` would always pass.
        return self.ok

    def __repr__(self) -> str:
        return "\n".join([self._verdict(), *self._torchs(), *self._gaps()])

    def _torchs(self) -> list[str]:
        listed = [each for each in self.torch_faults if each not in self.failures]
        heading = f"{VARIANTS_HEADING} (.torch_faults; strict=True fails on them):"
        return [heading, *self.explanations(listed)] if listed else []

    def _gaps(self) -> Iterator[str]:
        """A line for each cause, unless the entries are failures and so have been shown."""
        if not any(each.kind == "unchecked" for each in self.failures):
            for code in count_by_cause([self.unchecked]):
                first, *rest = (each for each in self.unchecked if each.code == code)
                more = f" (and {len(rest)} more in .unchecked)" if rest else ""
                yield f"not checked [{code}]: {first}{more}"

    def _verdict(self) -> str:
        if not self.failures:
            known = len({failure.mode for failure in self.known})
            others = {
                "failed as known": known,
                "only replayed, with no code from Inductor": len(self.replayed),
                f"not run: {next(iter(self.not_run.values()), '')}": len(self.not_run),
            }
            passed = count(max(len(self.modes) - sum(others.values()), 0), "mode")
            where = "" if self.device == "cpu" else f" on {self.device}"
            listed = [f"{number} {what}" for what, number in others.items() if number]
            return ", ".join([f"{passed} passed{where}", *listed])
        return "\n".join(self.explanations(self.failures))

    def explanations(self, failures: Iterable[Failure]) -> list[str]:
        """One text for the failures that are alike."""
        alike: dict[Hashable, list[Failure]] = {}
        for failure in failures:
            alike.setdefault(failure.identity, []).append(failure)
        return [self._explain(group) for group in alike.values()]

    def _explain(self, group: list[Failure]) -> str:
        first = group[0]
        if first.mode == EAGER:
            return str(first)
        where = self._where(_parse(failure.mode for failure in group))
        return f'{first}\n  fails in: {where}\n  rerun with: modes="{first.mode}"'

    def _where(self, modes: set[Mode]) -> str:
        return describe(modes, _parse(self.modes))


@dataclass(repr=False)
class AuditReport(Report):
    """What `audit` found. `failures` has the op's own faults, and torch's only if it was strict."""

    variants: list[str] = field(default_factory=list)  # Those that ran.
    skipped: dict[str, str] = field(default_factory=dict)  # With the reason.
    # Those that may be invalid calls, and in which the op did not raise but left its memory.
    crashed: dict[str, str] = field(default_factory=dict)
    too_small: str = ""  # Why none of its calls could show much.
    has_no_elements: bool = False

    @property
    def ok(self) -> bool:
        is_idle = self.has_no_elements or (self.not_run and not self.variants)
        return not (self.failures or is_idle)

    def _verdict(self) -> str:
        verdict = "No fault was found in the op." if self.ok else "Nothing was audited."
        lines = self.explanations(self.failures) or [verdict]
        if uses := [each for each in self.torch_faults if each not in self.failures]:
            lines.append("torch miscompiles these uses of any op (see .torch_faults):")
            lines += [f"  {line}" for line in self._in_brief(uses)]
        lines += [f"note: {each}" for each in self.notes.get(EAGER, ())]
        crashed = f", {len(self.crashed)} crashed (see .crashed)" if self.crashed else ""
        ran = f"{count(len(self.variants), 'variant')} ran, {len(self.skipped)} skipped{crashed}."
        only = " Nothing was compiled." if ONLY_IN_EAGER in self.skipped.values() else ""
        return "\n".join([*lines, ran + only])

    def _torchs(self) -> list[str]:
        return []  # The verdict has them.

    def _in_brief(self, failures: list[Failure]) -> Iterator[str]:
        by_use: dict[str, list[Failure]] = {}
        for failure in failures:
            by_use.setdefault(f"{label_prefix(failure.label)}{failure.use}:", []).append(failure)
        for heading, group in by_use.items():
            known = dict.fromkeys(
                name for each in group if each.blame for name in each.blame.looks_like
            )
            likeness = f"; looks like {', '.join(known)}" if known else ""
            yield f"{heading} {self._where(_parse(each.mode for each in group))}{likeness}"

    def _where(self, modes: set[Mode]) -> str:
        # The programs run in different sets of modes.
        return (
            ", ".join(map(str, sorted(modes, key=lambda mode: mode.rank)))
            if len(modes) < 5
            else super()._where(modes)
        )


def _parse(names: Iterable[str]) -> set[Mode]:
    return {Mode.parse(name) for name in names}


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


class Coverage(NamedTuple):
    """How much was checked layer by layer."""

    checkpoints: int = 0  # Eager's calls of matrix products, convolutions, attention and kernels.
    recorded: int = 0  # Those that compiled code was seen to make too.
    fused: int = 0  # Results of calls that only compiled code makes, which were compared as well.

    @classmethod
    def total(cls, parts: Iterable[Sequence[int]]) -> "Coverage":
        return cls(*map(sum, zip(cls(), *parts, strict=True)))

    def __str__(self) -> str:
        fused = f", and at {count(self.fused, 'result')} of fused ops" if self.fused else ""
        text = f"Values were compared at {self.recorded} of {count(self.checkpoints, 'checkpoint')}"
        longer = " Where none was seen, a small fault can hide in the noise of a longer stretch."
        return f"{text}{fused}." + (longer if self.recorded + self.fused < self.checkpoints else "")

"""What a verdict leaves out."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from harness.model.findings import Finding

POLICIES = ("list", "fail")

# By code, what a summary calls it. docs/unchecked.md explains each.
CAUSES = {
    "not_run": "the whole mode",
    "mode": "a mode that did not apply",
    "variant": "later calls that differ",
    "cache": "a warm cache that was not hit",
    "cache_key": "edits that a warm cache would hide",
    "notion": "what an exported program has no notion of",
    "replayed": "generated code",
    "contract": "an op's contract",
    "gradient": "gradients",
    "derivative": "a backward formula",
    "reference": "agreement with the reference",
    "state": "hidden state",
    "effect": "an op's effect",
    "uninitialised": "uninitialised memory",
    "all_nan": "results that are all NaN",
    "noise": "differences within large rounding noise",
    "tolerance": "rounding noise that could not be measured",
    "checkpoints": "the values between checkpoints",
    "expectation": "an expectation",
    "unsafe": "graphs that cannot safely run twice",
    "memory": "calls beyond the memory budget",
    "twin": "calls that eager could not repeat",
    "random": "values that depend on random numbers",
    "guards": "dropped guards",
    "threads": "arguments that other threads may have written",
    "signal": "checks that were cut short",
    "loaded": "compiled code that was loaded",
    "unseen": "compiled code that eager has no graph of",
    "process": "processes that could not be watched, and compiles that raised",
}


@dataclass(frozen=True)
class Unchecked:
    """One thing that was not checked."""

    code: str
    sentence: str
    modes: tuple[str, ...] = ()
    subject: str = ""  # The path of the value that it is about, if any.

    def __str__(self) -> str:
        return self.sentence

    @property
    def finding(self) -> Finding:
        """The entry as a failure, for `unchecked="fail"`."""
        text = self.sentence
        return Finding("unchecked", self.code, text, at_fault="setup", observed=text)


def add_unchecked(listed: list[Unchecked], new: Iterable[Unchecked], mode: str) -> None:
    """Adds one mode's entries. An entry that is there already gets the mode."""
    for entry in new:
        alike = (at for at, each in enumerate(listed) if replace(each, modes=()) == entry)
        if (index := next(alike, None)) is None:
            listed.append(replace(entry, modes=(mode,)))
        elif mode not in listed[index].modes:
            listed[index] = replace(entry, modes=(*listed[index].modes, mode))


def count_by_cause(of_cells: Iterable[Iterable[Unchecked]]) -> dict[str, int]:
    """For each code that occurs, the number of cells that have it."""
    codes = [{each.code for each in entries} for entries in of_cells]
    counts = {code: sum(code in each for each in codes) for code in CAUSES}
    return {code: number for code, number in counts.items() if number}

"""The golden format. docs/goldens.md describes it; every released format must stay readable."""

from __future__ import annotations

import functools
import re
import textwrap

from harness.goldens.table import ALWAYS, Golden, Version, format_version
from harness.modes import AXIS_WORDS, BACKENDS, Mode, Words, cover, matrix
from harness.stages import INDUCTOR_STAGES, STAGES

FORMAT = 1
MAGIC = "# torch-op-harness golden"

_FIRST_LINE = re.compile(rf"{MAGIC}, format (\d+)\b.*")
_VERSIONS = re.compile(r"# recorded with torch (\d+\.\d+(?:, \d+\.\d+)*)")
_SECTION = re.compile(rf"== ({'|'.join(STAGES)})(?: \(torch>=(\d+\.\d+)\))?: (.+)")
_CONFLICT = re.compile(r"(<{7}|={7}|>{7}|\|{7})( .*)?")
_END = "== end"
_NO_GRAPH = "(no graph)"


class DamagedGoldenError(ValueError):
    """The message is the cause; the caller adds the file."""


class NewerGoldenError(DamagedGoldenError):
    pass


def format_golden(golden: Golden) -> str:
    sharing: dict[tuple[str, Version, str], list[Mode]] = {}
    for (stage, mode), history in golden.histories.items():
        for since, text in history.items():
            sharing.setdefault((stage, since, text), []).append(mode)

    def position(key: tuple[str, Version, str]) -> tuple[object, ...]:
        return STAGES.index(key[0]), key[1], min(mode.rank for mode in sharing[key])

    versions = ", ".join(map(format_version, sorted(golden.versions)))
    blocks = [f"{MAGIC}, format {FORMAT}\n# recorded with torch {versions}"]
    for key in sorted(sharing, key=position):
        stage, since, text = key
        alternatives = cover(sharing[key], functools.partial(_expand, stage))
        label = ", ".join("-".join(words) or "all" for words in alternatives)
        when = "" if since == ALWAYS else f" (torch>={format_version(since)})"
        blocks.append(f"== {stage}{when}: {label}\n{text or _NO_GRAPH}")
    return "\n\n".join([*blocks, _END]) + "\n"


def _expand(stage: str, words: Words) -> set[Mode]:
    """Words that name no backend stand for the built-in backends that have the stage."""
    named = [word for word in words if word not in AXIS_WORDS]
    backends = named or (["inductor"] if stage in INDUCTOR_STAGES else BACKENDS)
    return {mode for mode in matrix(backends) if mode.has(words)}


def parse_golden(text: str) -> Golden:
    cleaned = textwrap.dedent(re.sub(r"\r\n?", "\n", text.lstrip("\ufeff")))
    numbered = enumerate((line.rstrip() for line in cleaned.split("\n")), 1)
    lines = [(number, line) for number, line in numbered if line]
    _check_whole(lines)
    versions = _VERSIONS.fullmatch(lines[1][1])
    if not versions:
        raise DamagedGoldenError(f"line {lines[1][0]} should read '# recorded with torch X.Y'")
    golden = Golden(set(map(_parse_version, versions[1].split(", "))))
    sections: list[tuple[int, str, list[str]]] = []
    for number, line in lines[2:-1]:
        if line.startswith("==") or not sections:
            sections.append((number, line, []))
        else:
            sections[-1][2].append(line)
    for section in sections:
        _add_section(golden, *section)
    return golden


def _check_whole(lines: list[tuple[int, str]]) -> None:
    for number, line in lines:
        if _CONFLICT.fullmatch(line):
            raise DamagedGoldenError(f"it has a merge-conflict marker on line {number}")
    first = lines[0][1] if lines else ""
    header = _FIRST_LINE.fullmatch(first)
    if header and int(header[1]) > FORMAT:
        raise NewerGoldenError(
            f"it has format {header[1]}, newer than the format {FORMAT} that this release reads"
        )
    if not header and not (len(lines) <= 1 and f"{MAGIC}, format ".startswith(first)):
        raise DamagedGoldenError(f"its first line is not '{MAGIC}, format {FORMAT}'")
    if len(lines) < 3 or lines[-1][1] != _END:
        if any(line == _END for _, line in lines[2:]):
            raise DamagedGoldenError(f"it has text after '{_END}'")
        raise DamagedGoldenError(f"it is cut short: its last line is not '{_END}'")


def _add_section(golden: Golden, number: int, heading: str, body: list[str]) -> None:
    match = _SECTION.fullmatch(heading)
    if not match:
        raise DamagedGoldenError(f"line {number} is not a section heading: {heading!r}")
    if not body:
        raise DamagedGoldenError(f"the section on line {number} is empty")
    stage, since = match[1], _parse_version(match[2]) if match[2] else ALWAYS
    text = "" if body == [_NO_GRAPH] else "\n".join(body).replace("\ndef ", "\n\ndef ")
    modes: set[Mode] = set()
    for label in map(str.strip, match[3].split(",")):
        named = _expand(stage, () if label == "all" else tuple(label.split("-")))
        if not named:
            raise DamagedGoldenError(f"{label!r} on line {number} names no mode")
        modes |= named
    for mode in sorted(modes):
        history = golden.histories.setdefault((stage, mode), {})
        if since in history:
            raise DamagedGoldenError(f"line {number} gives a second {stage} graph for {mode}")
        history[since] = text


def _parse_version(text: str) -> Version:
    major, minor = text.split(".")
    return int(major), int(minor)

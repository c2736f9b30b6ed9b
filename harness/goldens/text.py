"""The golden format. docs/goldens.md describes it; every released format must stay readable."""

import functools
import re
import textwrap
from collections.abc import Iterator

from harness.goldens.table import (
    ALWAYS,
    FORMAT,
    IN_FORMAT_1,
    NO_GRAPH,
    Golden,
    Version,
    format_version,
)
from harness.model.modes import AXIS_WORDS, STANDARD, Mode, Words, cover, matrix
from harness.model.stages import INDUCTOR_STAGES, STAGES

MAGIC = "# torch-op-harness golden"

_FIRST_LINE = re.compile(rf"{MAGIC}, format (\d+)\b.*")
_RELEASES = r"\d+\.\d+(?:, \d+\.\d+)*"
_PLACE = r"cuda|(?:cuda-)?rank\d+"
_ON = re.compile(rf";? on ({_PLACE}) ({_RELEASES})")
_VERSIONS = re.compile(rf"# recorded with torch(?: ({_RELEASES}))?(?:{_ON.pattern})*")
_SECTION = re.compile(
    rf"== ({'|'.join(STAGES)})(?: \(torch>=(\d+\.\d+)\))?(?: on ({_PLACE}))?: (.+)"
)
_LATER = "If a later release wrote it, upgrade torch-op-harness"
_CONFLICT = re.compile(r"(<{7}|={7}|>{7}|\|{7})( .*)?")
_END = "== end"
_AS_ON_CPU = "(as on the cpu)"


class DamagedError(ValueError):
    """A golden's text is not whole. The message is the cause; the caller adds the file."""


class NewerFormatError(DamagedError):
    pass


def format_golden(golden: Golden) -> str:
    others = sorted(golden.devices.items())
    recorded = [
        label + ", ".join(map(format_version, sorted(each.versions)))
        for label, each in [("", golden), *((f"on {place} ", each) for place, each in others)]
        if each.versions and (each is golden or each.histories)
    ]
    header = f"{MAGIC}, format {golden.format}\n# recorded with torch {'; '.join(recorded)}"
    sections = list(_sections(golden, "", NO_GRAPH))
    for place, each in others:
        sections += _sections(each, f" on {place}", _AS_ON_CPU)
    return "\n\n".join([header, *sections, _END]) + "\n"


def _sections(golden: Golden, device: str, empty: str) -> Iterator[str]:
    sharing: dict[tuple[str, Version, str], list[Mode]] = {}
    for (stage, mode), history in golden.histories.items():
        for since, text in history.items():
            sharing.setdefault((stage, since, text), []).append(mode)

    def position(key: tuple[str, Version, str]) -> tuple[object, ...]:
        return STAGES.index(key[0]), key[1], min(mode.rank for mode in sharing[key])

    for key in sorted(sharing, key=position):
        stage, since, text = key
        alternatives = cover(sharing[key], functools.partial(_expand, stage))
        label = ", ".join("-".join(words) or "all" for words in alternatives)
        when = "" if since == ALWAYS else f" (torch>={format_version(since)})"
        yield f"== {stage}{when}{device}: {label}\n{text or empty}"


def _expand(stage: str, words: Words) -> set[Mode]:
    """The modes of a heading. With no runner named, the standard ones that have the stage."""
    named = [word for word in words if word not in AXIS_WORDS]
    runners = named or (["inductor"] if stage in INDUCTOR_STAGES else STANDARD)
    return {mode for mode in matrix(runners) if mode.has(words)}


def parse_golden(text: str) -> Golden:
    cleaned = textwrap.dedent(re.sub(r"\r\n?", "\n", text.lstrip("\ufeff")))
    numbered = enumerate((line.rstrip() for line in cleaned.split("\n")), 1)
    lines = [(number, line) for number, line in numbered if line]
    format_number = _format_if_whole(lines)
    versions = _VERSIONS.fullmatch(lines[1][1])
    if not versions:
        raise DamagedError(f"line {lines[1][0]} should read '# recorded with torch X.Y'")
    golden = Golden(_parse_versions(versions[1] or ""), format=format_number)
    for place, listed in _ON.findall(lines[1][1]):
        golden.devices[place] = Golden(_parse_versions(listed))
    sections: list[tuple[int, str, list[str]]] = []
    for number, line in lines[2:-1]:
        if line.startswith("==") or not sections:
            sections.append((number, line, []))
        else:
            sections[-1][2].append(line)
    for section in sections:
        _add_section(golden, *section)
    return golden


def _format_if_whole(lines: list[tuple[int, str]]) -> int:
    for number, line in lines:
        if _CONFLICT.fullmatch(line):
            raise DamagedError(f"it has a merge-conflict marker on line {number}")
    first = lines[0][1] if lines else ""
    header = _FIRST_LINE.fullmatch(first)
    if header and int(header[1]) > FORMAT:
        raise NewerFormatError(
            f"it has format {header[1]}, newer than the format {FORMAT} that this release reads"
        )
    if not header and not (len(lines) <= 1 and f"{MAGIC}, format ".startswith(first)):
        raise DamagedError(f"its first line is not '{MAGIC}, format {FORMAT}'")
    if len(lines) < 3 or lines[-1][1] != _END:
        if any(line == _END for _, line in lines[2:]):
            raise DamagedError(f"it has text after '{_END}'")
        raise DamagedError(f"it is cut short: its last line is not '{_END}'")
    assert header
    return max(int(header[1]), 1)


def _add_section(golden: Golden, number: int, heading: str, body: list[str]) -> None:
    match = _SECTION.fullmatch(heading)
    if not match:
        raise DamagedError(f"line {number} is not a section heading: {heading!r}. {_LATER}")
    if not body:
        raise DamagedError(f"the section on line {number} is empty")
    stage, since = match[1], _parse_version(match[2]) if match[2] else ALWAYS
    if match[3]:
        golden = golden.devices.setdefault(match[3], Golden())
    text = (
        ""
        if body == [_AS_ON_CPU if match[3] else NO_GRAPH]
        else "\n".join(body).replace("\ndef ", "\n\ndef ")
    )
    text = text.replace(f"{IN_FORMAT_1}\n", IN_FORMAT_1, 1)
    modes: set[Mode] = set()
    for label in map(str.strip, match[4].split(",")):
        named = _expand(stage, () if label == "all" else tuple(label.split("-")))
        if not named:
            raise DamagedError(f"{label!r} on line {number} names no mode. {_LATER}")
        modes |= named
    for mode in sorted(modes):
        history = golden.histories.setdefault((stage, mode), {})
        if since in history:
            raise DamagedError(f"line {number} gives a second {stage} graph for {mode}")
        history[since] = text


def _parse_versions(listed: str) -> set[Version]:
    return set(map(_parse_version, filter(None, listed.split(", "))))


def _parse_version(text: str) -> Version:
    major, minor = text.split(".")
    return int(major), int(minor)

"""A way in which an op breaks its own declaration."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from harness.model.report import finding


class Rule(Enum):
    WRITE = "writes to an argument that is not declared mutable"
    STRAY_WRITE = "writes outside an argument"
    RESHAPE = "changes an argument's shape or memory"
    ALIAS = "returns memory that is not its own"
    NO_FAKE = "has no fake kernel that works"
    FAKE_REFUSES = "has a fake kernel that refuses the call on purpose"
    FAKE_LIES = "has a fake kernel that disagrees with the real one"
    SCHEMA = "has a schema that torch cannot functionalize"
    LAYOUT = "gives other values for another layout"
    DEATH = "kills the process"


@dataclass(frozen=True)
class Breach:
    rule: Rule
    op: str
    subject: str  # The argument or return at fault, if it is one.
    headline: str  # Goes on from the op's name.
    remedy: str
    call: str
    details: tuple[str, ...] = ()

    @property
    def identity(self) -> tuple[Rule, str, str]:
        """Equal for the same fault in another call."""
        return self.rule, self.op, self.subject

    @property
    def writes_out_of_bounds(self) -> bool:
        """Whether even eager cannot safely make the call."""
        return self.rule in (Rule.STRAY_WRITE, Rule.DEATH)

    @property
    def corrupts_memory(self) -> bool:
        """Whether code that runs the op, or trusts its declaration, may write past a buffer."""
        return self.writes_out_of_bounds or self.rule in (Rule.RESHAPE, Rule.FAKE_LIES)

    def __str__(self) -> str:
        lines = [*self.details, f"call: {self.call}", f"remedy: {self.remedy}"]
        return finding(f"{self.op} {self.headline}", lines)

"""A golden's place, in a file of its own or inline, and what is read from and written to it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from harness.errors import display_path
from harness.goldens.files import decode, write_atomically
from harness.goldens.inline import InlineError, find_ordinal, replace_literal
from harness.goldens.table import Golden
from harness.goldens.text import (
    MAGIC,
    DamagedGoldenError,
    NewerGoldenError,
    format_golden,
    parse_golden,
)


class GoldenError(Exception):
    """A golden cannot be read or written. The message names it and the cause."""


@dataclass(frozen=True)
class Slot:
    file: str
    # Only for an inline golden:
    line: int = 0
    inline: str | None = None
    ordinal: int | None = None

    @classmethod
    def of_literal(cls, source: Path, line: int, text: str) -> Slot:
        try:
            ordinal = find_ordinal(source.read_bytes(), line, text)
        except (OSError, InlineError):
            ordinal = None  # It can still be compared.
        return cls(str(source), line, text, ordinal)

    def __str__(self) -> str:
        path = display_path(Path(self.file))
        return path if self.inline is None else f"Expect at {path}:{self.line}"

    def read(self) -> Golden:
        """An empty Golden if there is none yet."""
        try:
            text = self._text()
            return Golden() if text is None else parse_golden(text)
        except NewerGoldenError as error:
            cause = f"{error}. Upgrade torch-op-harness"
        except (DamagedGoldenError, UnicodeError) as error:
            what = "delete the file" if self.inline is None else "empty the string"
            cause = f"{error}. Repair it, or {what} and record it again with --update-goldens"
        except OSError as error:
            cause = str(error.strerror)
        raise GoldenError(f"Cannot read the golden {self}: {cause}.")

    def _text(self) -> str | None:
        if self.inline is not None:
            # As with expecttest, any placeholder may stand there until the first update.
            return self.inline if MAGIC in self.inline or "<<<<<<<" in self.inline else None
        try:
            return decode(Path(self.file).read_bytes())
        except FileNotFoundError:
            return None

    def write(self, golden: Golden) -> None:
        path, text = Path(self.file), format_golden(golden)
        try:
            data = text.encode()
            if self.inline is not None:
                data = replace_literal(path.read_bytes(), self.ordinal, self.inline, text)
            write_atomically(path, data)
        except (OSError, InlineError) as error:
            raise GoldenError(f"Cannot write the golden {self}: {error}.") from None

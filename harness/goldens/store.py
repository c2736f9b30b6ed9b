"""A golden's place, in a file of its own or inline, and what is read from and written to it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from harness.errors import display_path
from harness.goldens.files import decode, write_atomically
from harness.goldens.inline import InlineError, replace_literal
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
    line: int = 0  # Of an inline golden.
    inline: str | None = None

    def __str__(self) -> str:
        return display_path(Path(self.file)) + (f":{self.line}" if self.line else "")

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
        """Inline goldens of one file must be written bottom up, since lines move."""
        path, text = Path(self.file), format_golden(golden)
        try:
            data = text.encode()
            if self.inline is not None:
                data = replace_literal(path.read_bytes(), self.line, self.inline, text)
            write_atomically(path, data)
        except (OSError, InlineError) as error:
            raise GoldenError(f"Cannot write the golden {self}: {error}.") from None

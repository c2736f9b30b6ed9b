"""A golden's place, in a file of its own or inline, and what is read from and written to it."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from harness.goldens import inline
from harness.goldens.inline import InlineError
from harness.goldens.table import Golden
from harness.goldens.text import MAGIC, DamagedError, NewerFormatError, format_golden, parse_golden
from harness.model import limits
from harness.model.errors import display_path
from harness.system.files import LOCKED_DRAFT, locked, write_atomically

_TOO_LARGE = limits.larger_than(limits.GOLDEN_BYTES)
_parse_once = functools.lru_cache(maxsize=1)(parse_golden)


class GoldenError(Exception):
    """A golden cannot be read or written. The message names it and the cause."""


@dataclass(frozen=True)
class Slot:
    file: str
    # Only for an inline golden:
    line: int = 0
    inline: str | None = None
    ordinal: int | None = None
    skeleton: str = ""  # Of its file.

    @classmethod
    def of_literal(cls, source: Path, line: int, text: str) -> Slot:
        try:
            code = source.read_bytes()
            ordinal, around = inline.find_ordinal(code, line, text), inline.skeleton(code)
        except (OSError, InlineError):
            ordinal, around = None, ""  # It can still be compared.
        return cls(str(source), line, text, ordinal, around)

    def __str__(self) -> str:
        path = display_path(Path(self.file))
        return path if self.inline is None else f"Expect at {path}:{self.line}"

    def read(self, parse: Callable[[str], Golden] = parse_golden) -> Golden:
        """Reads the golden, which is empty if there is none yet."""
        try:
            text = self._text()
            return Golden() if text is None else parse(text)
        except NewerFormatError as error:
            cause = f"{error}. Upgrade torch-op-harness"
        except (DamagedError, UnicodeError) as error:
            what = "delete the file" if self.inline is None else "empty the string"
            cause = f"{error}. Repair it, or {what} and record it again with --update-goldens"
        except OSError as error:
            cause = str(error.strerror)
        raise GoldenError(f"Cannot read the golden {self}: {cause}.")

    def peek(self) -> Golden:
        """Reads the golden for the cells of a case to share, so it must not be changed."""
        return self.read(_parse_once)

    def _text(self) -> str | None:
        if self.inline is not None:
            # As with expecttest, any placeholder may stand there until the first update.
            return self.inline if MAGIC in self.inline or "<<<<<<<" in self.inline else None
        try:
            if Path(self.file).stat().st_size > limits.GOLDEN_BYTES:
                raise DamagedError(f"it is {_TOO_LARGE}")
            data = Path(self.file).read_bytes()
            return data.decode(json.detect_encoding(data))
        except FileNotFoundError:
            return None

    @contextmanager
    def editing(self) -> Iterator[Slot]:
        """Keeps other updates out, and yields the slot as they have left it."""
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(Path(self.file).resolve().parent))
            except OSError as error:
                raise GoldenError(f"Cannot write the golden {self}: {error.strerror}.") from None
            yield self._refreshed()

    def edit(self, change: Callable[[Golden], bool]) -> bool:
        """Writes the golden if `change` says that it has changed it, and returns the same."""
        with self.editing() as current:
            if is_changed := change(golden := current.read()):
                current.write(golden)
        return is_changed

    def _refreshed(self) -> Slot:
        if self.ordinal is not None:
            with suppress(OSError, InlineError):  # Writing will say so.
                if inline.skeleton(code := Path(self.file).read_bytes()) == self.skeleton:
                    text = inline.read_literals(code)[self.ordinal][1]
                    return replace(self, inline=text) if MAGIC in text else self
        return self

    def write(self, golden: Golden) -> None:
        """Writes the golden. Call it only while `editing`."""
        path, text = Path(self.file), format_golden(golden)
        if len(data := text.encode()) > limits.GOLDEN_BYTES:
            raise GoldenError(f"Cannot write the golden {self}: it would be {_TOO_LARGE}.")
        try:
            if self.inline is not None:
                data = inline.replace_literal(path.read_bytes(), self.ordinal, self.inline, text)
            write_atomically(path, data, LOCKED_DRAFT)
        except (OSError, InlineError) as error:
            cause = getattr(error, "strerror", None) or error
            raise GoldenError(f"Cannot write the golden {self}: {cause}.") from None


def inline_slots(source: Path) -> list[Slot]:
    """The recorded inline goldens of a Python file."""
    code = source.read_bytes()
    literals = inline.read_literals(code) if MAGIC.encode() in code else []
    return [
        Slot(str(source), line, text, ordinal, inline.skeleton(code))
        for ordinal, (line, text) in enumerate(literals)
        if MAGIC in text
    ]

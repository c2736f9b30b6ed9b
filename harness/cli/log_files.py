"""The lines of a saved log, whatever it was saved in."""

import gzip
import io
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from harness.graphs.saved import UnreadableLogError
from harness.model import limits

_TRACES = "dedicated_log_torch_trace*"
_GZIP = b"\x1f\x8b"
_DOCKER = '{"log":'


def files_of(name: str) -> list[str]:
    """The log itself, or the traces in a `TORCH_TRACE` folder."""
    if name == "-" or not Path(name).is_dir():
        return [name]
    if not (traces := sorted(Path(name).rglob(_TRACES))):
        raise UnreadableLogError(f"it is a folder, and has no file {_TRACES} of TORCH_TRACE")
    return list(map(str, traces))


def numbered_lines(name: str) -> Iterator[tuple[int, str]]:
    return _out_of_docker(_lines(name))


def _lines(name: str) -> Iterator[tuple[int, str]]:
    with _opened(name) as data:
        text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), errors="replace")
        number = 0
        while line := text.readline(limits.GRAPH_BYTES + 1):
            number += 1
            if len(line) > limits.GRAPH_BYTES:
                raise UnreadableLogError(
                    f"line {number} is {limits.larger_than(limits.GRAPH_BYTES)}"
                )
            yield number, line


@contextmanager
def _opened(name: str) -> Iterator[Any]:
    """Opens the log's bytes, once they are known to fit the limit. Parsing up to it takes hours."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(open(sys.stdin.fileno() if name == "-" else name, "rb"))  # noqa: PTH123
        if not file.seekable():  # A pipe can be read only once.
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            _read_within_limit(pipe, file.write)
            file.seek(0)
        _require_within_limit(os.fstat(file.fileno()).st_size)
        if file.peek(2).startswith(_GZIP):
            file = gzip.GzipFile(fileobj=file, mode="rb")
            _read_within_limit(file, len)
            file.rewind()
        yield file


def _read_within_limit(file: IO[bytes], use: Callable[[bytes], object]) -> None:
    total = 0
    while block := file.read(limits.MIB):
        _require_within_limit(total := total + len(block))
        use(block)


def _require_within_limit(size: int) -> None:
    if size > limits.LOG_BYTES:
        raise UnreadableLogError(f"it is {limits.larger_than(limits.LOG_BYTES)}")


def _out_of_docker(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Unpacks Docker's JSON records, which hold a long line in pieces."""
    begun: dict[object, str] = {}  # By stream.
    number = 0
    for number, line in lines:
        if not line.startswith(_DOCKER):
            yield number, line
            continue
        try:
            record = json.loads(line)
            stream = str(record.get("stream"))
            text = begun.pop(stream, "") + record["log"]
        except (ValueError, TypeError, RecursionError):
            raise UnreadableLogError(f"line {number} is not a whole record of Docker's") from None
        if len(text) > limits.GRAPH_BYTES:
            raise UnreadableLogError(f"line {number} is {limits.larger_than(limits.GRAPH_BYTES)}")
        if text.endswith("\n"):
            yield from ((number, each) for each in io.StringIO(text, newline=None))
        else:
            begun[stream] = text
    yield from ((number, text) for text in begun.values())

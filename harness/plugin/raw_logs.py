"""`--harness-logs`: the raw logs, as torch wrote them."""

from pathlib import Path

from harness.goldens.paths import file_stems
from harness.results.record import Record
from harness.system.files import write_atomically


def save_log(folder: Path, record: Record) -> None:
    module, _, case = record.case.partition("::")
    case = case.replace("[", "-").removesuffix("]")
    names = [*module.removesuffix(".py").split("/"), case, record.mode]
    *folders, stem = (file_stems([name])[0] for name in names if name)
    write_atomically(folder.joinpath(*folders, f"{stem}.log"), record.log.encode())

"""Audits the calls that a project's tests have made, op by op, into the run's journal."""

import fnmatch
import functools
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from harness._torch import devices
from harness._torch.compiler.settings import torch_version
from harness._torch.ops.library import find_op, ops_in
from harness.api.options import parse_options
from harness.auditing.auditing import Auditor
from harness.auditing.pooled_calls import CallPool, Offer
from harness.auditing.references import Reference, references_by_op
from harness.auditing.unsupported import Unsupported
from harness.capture.frozen_call import FrozenCall
from harness.capture.function_op import FunctionOp
from harness.capture.op_calls import AnyOp
from harness.engine.cell import Spec
from harness.model.errors import DeclarationError
from harness.model.findings import Failure
from harness.model.modes import AUDIT
from harness.results.audit_record import PLANNED, AuditRecord
from harness.results.baseline import audit_entries


@dataclass(frozen=True)
class LibraryAudit:
    pool: CallPool
    answers: Sequence[object]  # Of the hook for references.
    unsupported: Sequence[str]  # The ini file's lines.
    strict: bool
    blame: bool
    unchecked: str
    compiles: bool
    baseline: Collection[str] | None  # None accepts all.
    on_saved: Callable[[], None]
    _references: dict[str, Reference] = field(default_factory=dict)

    def run(self) -> None:
        recorder, journal = self.pool.recorder, self.pool.journal
        for calls in recorder.calls.values():
            if calls.frozen and not _is_callable(next(iter(calls.frozen.values())).op):
                calls.frozen, calls.left_out = {}, "it was unregistered before the audit"
        for name in recorder.ops():
            reason = recorder.calls[name].left_out if name in recorder.calls else ""
            journal.add(AuditRecord(name, AUDIT, reason=reason, key=uuid.uuid4().hex))
        plan = self.pool.plan()
        # Another worker's tests may have loaded an op that this one lacks.
        ops = {each.case for each in journal.records(AuditRecord)}
        self._references.update(references_by_op(self.answers, sorted(ops)))
        for name, offers in plan.items():
            journal.note(PLANNED, name, len(offers))
        for taken in self.pool.take(plan):
            self._audit(taken[0][0].sighting.op, taken)

    def _accepted(self, op: str, failure: Failure) -> list[str]:
        entries = audit_entries(op, failure)
        return entries if self.baseline is None or all(x in self.baseline for x in entries) else []

    def _audit(self, name: str, taken: Sequence[tuple[Offer, FrozenCall]]) -> None:
        calls, saved, start = [call for _, call in taken], 0, time.monotonic()
        accepted = functools.partial(self._accepted, name)
        auditor = Auditor(
            declared_unsupported(calls, self.unsupported),
            self.strict,
            compiles=self.compiles,
            declaration=functools.partial(_ini_line, name),
            needs_script=lambda failure: not accepted(failure),
        )
        record = AuditRecord(
            name, AUDIT, key=uuid.uuid4().hex, has_reference=name in self._references
        )
        record.torch, record.ran_on = str(torch_version()), devices.name_of(calls[0].device)

        def save() -> None:
            self.pool.journal.add(record.with_report(auditor.finish(self.unchecked), accepted))
            self.on_saved()

        def save_news() -> None:
            nonlocal saved
            report = auditor.finish(None)
            if (found := len(report.failures) + len(report.torch_faults)) > saved:
                saved = found
                save()

        auditor.on_finding, places = save_news, 0
        prepared = [self._prepared(call) for call in calls]
        brief = [at for at, (x, _) in enumerate(taken) if not (x.is_whole or x.is_spare)]
        is_sound = dict(zip(brief, auditor.screen([prepared[at] for at in brief]), strict=True))
        for at, (offer, _) in enumerate(taken):
            places += offer.is_whole
            is_whole, label = (
                bool(places and at not in brief),
                f"the call from {offer.sighting.test}",
            )
            if is_sound.get(at) or auditor.audit(*prepared[at], label, is_whole):
                places -= is_whole
                record.audited += is_whole
                record.checked += not is_whole
        record.finished, record.seconds = len(taken), time.monotonic() - start
        save()

    def _prepared(self, call: FrozenCall) -> tuple[FrozenCall, Spec]:
        name = call.op.name()
        reference, tolerance = self._references.get(name, Reference())
        options = {
            "blame": self.blame,
            "device": call.device,
            "reference": reference,
            "tolerance": tolerance,
        }
        options |= {"graph_breaks": "any"} if isinstance(call.op, FunctionOp) else {}
        (spec,) = parse_options(lambda: (), options, extra=())
        # Weights require grad by default. That asks for a formula only if a test went backward.
        call = call if name in self.pool.recorder.differentiated else replace(call, grads=())
        return call, spec


def _is_callable(op: AnyOp) -> bool:
    if isinstance(op, FunctionOp):
        return True
    return op.name() in ops_in(op.namespace) and find_op(op.name().replace("::", ".")) is op


def _ini_line(name: str, words: Sequence[str]) -> str:
    return f"`{name} {' '.join(words)}` in harness_audit_unsupported, in pytest's ini file"


def declared_unsupported(calls: Sequence[FrozenCall], lines: Sequence[str]) -> Unsupported:
    """Reads the ini lines: a pattern of op names, then words such as `out:strided`."""
    arguments = [argument.name for call in calls for argument in call.schema.arguments]
    by_argument: dict[str, list[str]] = {}
    for pattern, *words in map(str.split, lines):
        if fnmatch.fnmatchcase(calls[0].op.name(), pattern):
            for argument, _, word in (each.rpartition(":") for each in words):
                # A pattern may also cover ops that have no such argument.
                if not argument or argument in arguments:
                    by_argument.setdefault(argument, []).append(word)
    try:
        return Unsupported.parse(by_argument, arguments)
    except DeclarationError as error:
        raise DeclarationError(f"harness_audit_unsupported: {error}") from None

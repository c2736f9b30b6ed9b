"""Finds out why a call has taken its process down, where that may have been at a guard page."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from harness.auditing.eager_trials import eager_trial
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts.guard_pages import INCOMING, OWN, GuardPages
from harness.execute.trials import run_trial
from harness.model.findings import Finding
from harness.model.outcome import Outcome, Status
from harness.system.mappings import READABLE, WRITABLE


def at_guard_page(call: FrozenCall, tried: Sequence[GuardPages]) -> Finding | None:
    """Returns the stray access, or None if the call dies without those pages too."""

    def dies(pages: GuardPages) -> bool:
        trial = eager_trial(call, functools.partial(_run, pages, call), builds=False)
        return run_trial(trial).status is Status.DIED

    for pages in tried:
        if dies(replace(pages, protection=WRITABLE)):
            return None
        for path in (*call.views, OWN, *([INCOMING] if call.grads else [])):
            if dies(alone := replace(pages, only=[path])):
                return alone.breach(call, path, writes=dies(replace(alone, protection=READABLE)))
    return None


def _run(pages: GuardPages, call: FrozenCall) -> Outcome:
    return Outcome(pages.run(call))

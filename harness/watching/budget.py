"""The memory that one checked call may take."""

from harness.model.limits import MIB
from harness.model.watch_options import COPIES_PER_CHECK
from harness.watching.process_state import ProcessState
from harness.watching.refusals import CannotCheckError


class Budget:
    def __init__(self, state: ProcessState) -> None:
        self._state, self.nbytes = state, 0
        self.whole = state.options.memory * MIB
        self.refusal = ""  # Why the recording has stopped.

    def spend(self, copied: int, once: int = 0) -> None:
        """Counts bytes that are `copied` for each side and each moment, and those kept `once`."""
        state = self._state
        with state.counting:
            held = sum(each for budget, each in state.waiting.items() if budget is not self)
        self.nbytes += COPIES_PER_CHECK * copied + once
        if self.nbytes + held > self.whole:
            need = -(-(self.nbytes + held) // MIB)
            why = f"it needs {need:,} MiB or more, and the budget is {state.options.memory:,}"
            raise CannotCheckError("memory", why)

    def can_record(self, nbytes: int) -> bool:
        try:
            self.spend(0, nbytes)
        except CannotCheckError as error:
            self.refusal = str(error)
        return not self.refusal

    def hold(self) -> None:
        """Has other calls count these bytes, while this one waits for its backward pass."""
        with self._state.counting:
            self._state.waiting[self] = self.nbytes

    def release(self) -> None:
        with self._state.counting:
            self._state.waiting.pop(self, None)

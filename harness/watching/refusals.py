"""Why a call gets no verdict."""


class CannotCheckError(BaseException):
    """Ends a twin's run. No `except` of a user's code stops it. The message follows "since"."""

    def __init__(self, code: str, why: str) -> None:
        super().__init__(why)
        self.code = code


class HiddenStateError(CannotCheckError):
    """Eager makes a call that is not in the recording, of a kernel that may not run again."""

    def __init__(self, op: str) -> None:
        super().__init__("state", op)


class ForeignWriteError(CannotCheckError):
    """A twin was stopped before a write to the program's own memory."""

    def __init__(self, address: int) -> None:
        super().__init__("unsafe", "it writes to a tensor that is none of its arguments")
        self.address = address

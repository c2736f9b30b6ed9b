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

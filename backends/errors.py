"""Errors that are not about one argument. Those are plain TypeError and ValueError."""


class BackendError(RuntimeError):
    """A device, driver or compiler is missing, or refused a request."""


class CompileError(BackendError):
    """Source did not compile. The message ends with the compiler's log, which is also in `log`."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(f"{message}\n{log}".rstrip())
        self.log = log

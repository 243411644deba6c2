"""The errors a user can cause or meet. Each carries the command's exit code."""


class TensorOpError(Exception):
    """Says what is wrong, with the values involved; `hint` says what to do about it."""

    exit_code = 2

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return self.message if self.hint is None else f"{self.message}\n{self.hint}"


class InputError(TensorOpError, ValueError):
    """Bad usage, or an input that cannot be used."""


class NoViewError(TensorOpError):
    """A reshape needs a copy, and the caller forbade one."""

    exit_code = 1


class MachineError(TensorOpError):
    """The machine failed us: no GPU, a full disk, a lock, a lost cluster."""

    exit_code = 3


def as_error(failure: TensorOpError | OSError | MemoryError) -> TensorOpError:
    """What the system raised, as one of ours."""
    if isinstance(failure, MemoryError):
        return MachineError("out of memory", "Lower --memory, or leave out --repeat.")
    if isinstance(failure, OSError):
        place = f"{failure.filename}: " if failure.filename else ""
        return MachineError(f"{place}{failure.strerror or failure}")
    return failure

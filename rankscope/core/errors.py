"""Errors that the user can act on. Library code raises them and the command line renders them."""


class RankscopeError(Exception):
    """One line that names the cause and, where there is one, what to try."""


class UsageError(RankscopeError, ValueError):
    """An argument or a setting makes no sense."""


class InputError(RankscopeError):
    """A file or folder cannot be read."""

    def __init__(self, name: object, cause: str) -> None:
        super().__init__(str(name), cause)
        self.name = str(name)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}"


class NewerFormatError(InputError):
    """The file is ours, but a later release wrote it."""

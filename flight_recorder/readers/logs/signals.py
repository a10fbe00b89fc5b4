"""Signals by the names that logs give them. The numbers are Linux's, wherever this runs."""

SIGINT, SIGABRT, SIGKILL, SIGSEGV, SIGTERM = 2, 6, 9, 11, 15

_NAMES = {
    1: ("SIGHUP", "Hangup"),
    SIGINT: ("SIGINT", "Interrupt"),
    3: ("SIGQUIT", "Quit"),
    4: ("SIGILL", "Illegal instruction"),
    SIGABRT: ("SIGABRT", "Aborted"),
    7: ("SIGBUS", "Bus error"),
    8: ("SIGFPE", "Floating point exception", "Floating-point exception"),
    SIGKILL: ("SIGKILL", "Killed"),
    SIGSEGV: ("SIGSEGV", "Segmentation fault", "EXC_BAD_ACCESS", "access violation"),
    SIGTERM: ("SIGTERM", "Terminated"),
}


def signal_named(text: str) -> int | None:
    """The signal whose name or description starts the text."""
    return next((number for number, names in _NAMES.items() if text.startswith(names)), None)

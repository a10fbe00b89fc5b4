"""Signals and their names. The numbers are Linux's, wherever this runs."""

SIGINT, SIGABRT, SIGBUS, SIGKILL, SIGSEGV, SIGTERM = 2, 6, 7, 9, 11, 15
FAULTS = (4, SIGABRT, SIGBUS, 8, SIGSEGV)
"""A thread brings these on itself."""
REQUESTS_TO_STOP = (1, SIGINT, 3, 10, 12, SIGTERM, 24)
"""Schedulers announce a preemption or a limit with SIGUSR1, SIGUSR2 and SIGXCPU."""
_NAMES = {
    1: ("SIGHUP", "Hangup"),
    SIGINT: ("SIGINT", "Interrupt"),
    3: ("SIGQUIT", "Quit"),
    4: ("SIGILL", "Illegal instruction"),
    5: ("SIGTRAP", "Trace/breakpoint trap"),
    SIGABRT: ("SIGABRT", "Aborted"),
    SIGBUS: ("SIGBUS", "Bus error"),
    8: ("SIGFPE", "Floating point exception", "Floating-point exception"),
    SIGKILL: ("SIGKILL", "Killed"),
    10: ("SIGUSR1", "User defined signal 1"),
    SIGSEGV: ("SIGSEGV", "Segmentation fault", "EXC_BAD_ACCESS", "access violation"),
    12: ("SIGUSR2", "User defined signal 2"),
    13: ("SIGPIPE", "Broken pipe"),
    14: ("SIGALRM", "Alarm clock"),
    SIGTERM: ("SIGTERM", "Terminated"),
    24: ("SIGXCPU", "CPU time limit exceeded"),
    25: ("SIGXFSZ", "File size limit exceeded"),
    31: ("SIGSYS", "Bad system call"),
}


def signal_name(number: int | None) -> str:
    return _NAMES[number][0] if number in _NAMES else f"signal {number}"


def signal_named(text: str) -> int | None:
    """The signal whose name or description starts the text."""
    return next((number for number, names in _NAMES.items() if text.startswith(names)), None)

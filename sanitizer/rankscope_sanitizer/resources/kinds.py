import enum


class ResourceKind(enum.IntEnum):
    """The numbers are in dumps."""

    FILE = 1
    SOCKET = 2
    TEMPORARY_DIRECTORY = 3
    SHARED_MEMORY = 4
    THREAD = 5
    PROCESS_GROUP = 6
    WORK = 7

"""The last line of a traceback, where several processes wrote theirs at the same moment."""

import re

_TYPE = re.compile(r"[A-Z]\w{0,60}?(?:Error|Exception|Interrupt)")
_PROBE = 12  # characters that tell where a message begins again


def unshuffled(text: str) -> tuple[str, int]:
    """One copy of `Type: message`, and how many the text holds. Any other text stays as it is.

    Python writes the module, the type, the colon and the message one by one, so the pieces of
    several processes may stand in any order.
    """
    named = _TYPE.search(text, 0, 200)
    if not named or " " in text[: named.start()].strip():
        return text, 1
    error_type = named[0]
    copies = len(re.findall(rf"{error_type}(?![\"'(),])", text))
    if copies < 2:
        return text, 1
    message = text[named.start() :].replace(error_type, "").lstrip(": ")
    if (again := message.find(message[:_PROBE], 1)) > 0:
        message = message[:again]
    return f"{error_type}: {message.rstrip(': ')}", copies

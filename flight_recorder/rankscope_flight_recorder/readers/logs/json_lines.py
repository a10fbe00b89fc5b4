"""Logs with a JSON object on each line, as container runtimes and log collectors store them."""

import json
import re
from typing import Any

_MESSAGE_KEYS = ("log", "textPayload", "message", "msg", "MESSAGE")
_POD_KEYS = (("kubernetes", "pod_name"), ("resource", "labels", "pod_name"))
_RECORD = re.compile(r'^\{\s?".*', re.MULTILINE)


def starts_with_record(text: str) -> bool:
    first, _, rest = text.lstrip().partition("\n")
    record = _parsed(first) if _RECORD.match(first) else None
    return record is not None and bool(rest.strip() or _message(record))


def unwrapped(text: str) -> str:
    """Each record becomes its message, on its own line still. Other lines stay as they are."""
    return _RECORD.sub(lambda line: _plain_line(_parsed(line[0])), text)


def _plain_line(record: object) -> str:
    pod = next(filter(None, (_text_at(record, keys) for keys in _POD_KEYS)), "")
    line = f"[pod/{pod}] {_message(record)}" if pod else _message(record)
    # The reader splits a line into messages at each carriage return.
    return line.rstrip().replace("\n", "\r")


def _message(record: object) -> str:
    return next(filter(None, (_text_at(record, (key,)) for key in _MESSAGE_KEYS)), "")


def _text_at(value: Any, keys: tuple[str, ...]) -> str:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""


def _parsed(line: str) -> object:
    try:
        return json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return None

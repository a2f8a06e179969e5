"""Formats the process's log on stderr: one line a record, whatever its text holds."""

import json
import logging
from datetime import UTC, datetime


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f"{key}={json.dumps(value)}" for key, value in _fields(record).items())
        head = self.formatTime(record), record.levelname, printable(record.message)
        return " ".join([*head, *fields])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def set_format(name: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if name == "json" else _Text())
    logging.basicConfig(handlers=[handler], force=True)


def printable(text: str) -> str:
    """Return the text with line breaks and terminal escapes spelled out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {key: value for key, value in getattr(record, "fields", {}).items() if value is not None}

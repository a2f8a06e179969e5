"""Builds and reads the parts of the ext_proc messages that extproc.proto defines."""

from collections.abc import Iterable, Mapping
from typing import Any

NO_BODY, FULL_DUPLEX = 0, 4  # of Envoy's BodySendMode
OVERWRITE = 2  # of its HeaderAppendAction


def headers_in(message: Any) -> list[tuple[bytes, bytes]]:
    return [(each.key.lower(), each.raw_value or each.value) for each in message.headers.headers]


def mutation(
    headers: Iterable[tuple[bytes, bytes]], remove: Iterable[bytes] = ()
) -> dict[str, Any]:
    options = [
        {"header": {"key": k, "raw_value": v}, "append_action": OVERWRITE} for k, v in headers
    ]
    return {"set_headers": options, "remove_headers": list(remove)}


def struct(members: Mapping[bytes, bytes | Mapping[bytes, bytes]]) -> dict[str, Any]:
    values = {
        key: {"string_value": each} if isinstance(each, bytes) else {"struct_value": struct(each)}
        for key, each in members.items()
    }
    return {"fields": [{"key": key, "value": value} for key, value in values.items()]}


def strings_in(request: Any, namespace: bytes, key: bytes) -> list[str] | None:
    """Return a metadata key's list, or its string split at commas. None if the key is missing."""
    for space in request.metadata_context.filter_metadata:
        for member in space.value.fields if space.key == namespace else ():
            if member.key == key:
                values = [member.value, *member.value.list_value.values]
                text = b",".join(each.string_value for each in values).decode(errors="replace")
                return text.replace(",", " ").split()
    return None

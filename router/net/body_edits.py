"""Sets fields in a request's body, so that the pod reads ours however the client wrote its own."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from .errors import ApiError

_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_BOUNDARY = re.compile(
    r'multipart/form-data\s*;\s*(?:charset=[\w-]+\s*;\s*)?boundary=(?:"([^"\\;]+)"|([^"\s;]+))\s*',
    re.I,
)


def with_fields(raw: bytes, changes: Mapping[str, Any]) -> bytes:
    """Return a JSON object with each of those fields once. Other values keep their spelling."""
    try:
        try:
            members = _MEMBERS.decode(raw)
        except (msgspec.DecodeError, ValueError):  # as for UTF-16 or NaN, which the pod takes
            return json.dumps(json.loads(raw) | dict(changes)).encode()
        members |= {name: msgspec.Raw(json.dumps(value)) for name, value in changes.items()}
        return msgspec.json.encode(members)
    except RecursionError:
        raise ApiError(400, "the body is nested too deeply") from None


def with_transfer_params(body: bytes, params: bytes) -> bytes:
    """Return a body that has no `kv_transfer_params` with those added. Its spelling is kept."""
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
    head = body[: body.rindex(b"}")]
    comma = b"" if head.rstrip().endswith(b"{") else b","
    return b'%b%b"kv_transfer_params":%b}' % (head, comma, params)


def with_form_field(raw: bytes, content_type: str, name: str, value: str) -> bytes:
    """Return a multipart form with that field added last, where it overrules any earlier one."""
    found = _BOUNDARY.fullmatch(content_type)
    delimiter = b"\r\n--" + (found[1] or found[2]).encode("latin-1") if found else b""
    if not delimiter or (end := raw.find(delimiter + b"--")) < 0:
        raise ApiError(400, "the form does not end with the boundary that its content-type gives")
    head = f'\r\ncontent-disposition: form-data; name="{name}"\r\n\r\n{value}'
    return b"".join([raw[:end], delimiter, head.encode(errors="replace"), raw[end:]])

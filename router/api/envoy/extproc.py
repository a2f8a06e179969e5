"""The fields of Envoy's ext_proc messages, and gRPC's health check, that the picker uses.

Only numbers and types are on the wire, so these few do in place of Envoy's generated modules, which
clash with other packages'. A map is a list of entries there, and text is taken as bytes.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

NO_BODY, FULL_DUPLEX = 0, 4  # of Envoy's BodySendMode
OVERWRITE = 2  # of its HeaderAppendAction
_MESSAGES = {
    "Request": (
        "Headers request_headers 2, Headers response_headers 3, Body request_body 4, "
        "Body response_body 5, Empty request_trailers 6, Empty response_trailers 7, "
        "Metadata metadata_context 8, Modes protocol_config 11"
    ),
    "Response": (
        "Answer request_headers 1, Answer response_headers 2, Answer request_body 3, "
        "Answer response_body 4, Empty request_trailers 5, Empty response_trailers 6, "
        "Immediate immediate_response 7, Struct dynamic_metadata 8"
    ),
    "Empty": "",
    "Modes": "int32 request_body_mode 1, int32 response_body_mode 2",
    "Headers": "HeaderMap headers 1, bool end_of_stream 3",
    "HeaderMap": "Header[] headers 1",
    "Header": "bytes key 1, bytes value 2, bytes raw_value 3",
    "Body": "bytes body 1, bool end_of_stream 2",
    "Answer": "Common response 1",
    "Common": "HeaderMutation header_mutation 2, BodyMutation body_mutation 3, bool reroute 5",
    "HeaderMutation": "HeaderOption[] set_headers 1, bytes[] remove_headers 2",
    "HeaderOption": "Header header 1, int32 append_action 3",
    "BodyMutation": "Body streamed_response 3",
    "Immediate": "Code status 1, HeaderMutation headers 2, bytes body 3",
    "Code": "int32 code 1",
    "Metadata": "Namespace[] filter_metadata 1",
    "Namespace": "bytes key 1, Struct value 2",
    "Struct": "Member[] fields 1",
    "Member": "bytes key 1, Value value 2",
    "Value": "bytes string_value 3, Struct struct_value 5, List list_value 6",
    "List": "Value[] values 1",
    "HealthRequest": "bytes service 1",
}


def _define(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="extproc.proto", syntax="proto3")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for kind, field, number in map(str.split, filter(None, fields.split(", "))):
            single = kind.removesuffix("[]")
            added = message.field.add(name=field, number=int(number))
            added.label = kinds.LABEL_OPTIONAL if single == kind else kinds.LABEL_REPEATED
            if single in _MESSAGES:
                added.type, added.type_name = kinds.TYPE_MESSAGE, f".{single}"
            else:
                added.type = getattr(kinds, f"TYPE_{single.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


Request, Response, HealthRequest, Code = _define("Request", "Response", "HealthRequest", "Code")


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
    """Of its metadata: a list, or one string with commas. None if the key is not there."""
    for space in request.metadata_context.filter_metadata:
        for member in space.value.fields if space.key == namespace else ():
            if member.key == key:
                values = [member.value, *member.value.list_value.values]
                text = b",".join(each.string_value for each in values).decode(errors="replace")
                return text.replace(",", " ").split()
    return None

"""The generated messages. tests/cluster/test_envoy.py exchanges them with a real Envoy."""

import re
from pathlib import Path

from kvfold.router.api.envoy import extproc, extproc_pb2

NOT_UTF8 = b"caf\xe9"


def over_the_wire(**fields):
    sent = extproc_pb2.ProcessingRequest(**fields)
    return extproc_pb2.ProcessingRequest.FromString(sent.SerializeToString())


def test_a_header_need_not_be_utf8():
    headers = [{"key": b"A", "raw_value": NOT_UTF8}, {"key": b"b", "value": NOT_UTF8}]
    request = over_the_wire(request_headers={"headers": {"headers": headers}})
    assert extproc.headers_in(request.request_headers) == [(b"a", NOT_UTF8), (b"b", NOT_UTF8)]


def test_metadata_need_not_be_utf8():
    entry = {"key": NOT_UTF8, "value": extproc.struct({NOT_UTF8: b"a," + NOT_UTF8})}
    request = over_the_wire(metadata_context={"filter_metadata": [entry]})
    assert extproc.strings_in(request, NOT_UTF8, NOT_UTF8) == ["a", "caf\ufffd"]


def test_the_generated_module_has_the_fields_of_the_proto_file():
    def fields_in(messages):
        for message in messages:
            yield from ((field.name, str(field.number)) for field in message.fields)
            yield from fields_in(message.nested_types)

    source = Path(extproc.__file__).with_suffix(".proto").read_text()
    generated = fields_in(extproc_pb2.DESCRIPTOR.message_types_by_name.values())
    assert sorted(generated) == sorted(re.findall(r"(\w+) = (\d+);", source)), "run `make proto`"

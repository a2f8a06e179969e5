"""What `Router` is told and what it answers could cross a process boundary."""

import msgspec
import pytest

from kvfold.router.routing import messages

STRUCTS = [each for each in vars(messages).values() if isinstance(each, msgspec.StructMeta)]


def kinds_in(info):
    yield type(info)
    for name in ("fields", "types", "item_types"):
        for inner in getattr(info, name, ()):
            yield from kinds_in(getattr(inner, "type", inner))
    if hasattr(info, "item_type"):
        yield from kinds_in(info.item_type)


@pytest.mark.parametrize("struct", STRUCTS)
def test_a_message_holds_only_plain_data(struct):
    kinds = set(kinds_in(msgspec.inspect.type_info(struct)))
    assert len(kinds) > 1
    assert not kinds & {msgspec.inspect.CustomType, msgspec.inspect.AnyType}


def test_the_check_covers_the_three_of_every_attempt():
    assert {messages.RouteRequest, messages.Route, messages.Outcome} <= set(STRUCTS)

import json

from hypothesis import given
from hypothesis import strategies as st

from kvfold.router.net.blocked_fields import BLOCKED_FIELDS, EXTRAS, has_blocked, remove_blocked

NAMES = st.sampled_from(["kv_transfer_params", "kv_cache_report_mode", EXTRAS, "a", '"},:', ""])
SPACE = st.sampled_from(["", " ", "\r\n\t"])


def objects(values):
    member = st.tuples(SPACE, NAMES.map(json.dumps), SPACE, st.just(":"), SPACE, values, SPACE)
    return st.lists(member.map("".join), max_size=5).map(lambda each: "{" + ",".join(each) + "}")


LEAVES = st.sampled_from(["1.0", "null", '"}\\""', "[{}, []]", "{ }"])


def members(text):
    """Repeated names too."""
    return json.loads(text, object_pairs_hook=tuple)


def allowed(pairs):
    return tuple(pair for pair in pairs if pair[0] not in BLOCKED_FIELDS)


@given(SPACE, objects(st.recursive(LEAVES, objects, max_leaves=6)), SPACE)
def test_only_blocked_fields_are_cut(before, sent, after):
    text = before + sent + after
    cut = remove_blocked(text, json.JSONDecoder())
    assert members(cut) == tuple(
        (name, allowed(value) if name == EXTRAS and type(value) is tuple else value)
        for name, value in allowed(members(text))
    )
    assert not has_blocked(json.loads(cut))
    assert has_blocked(json.loads(text)) or json.loads(cut) == json.loads(text)
    rest = iter(text)
    assert all(character in rest for character in cut)
    assert members(cut) != members(text) or cut == text

"""The native reader's result as Python objects, for tests to compare with the decoder's."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset

from kvfold.cext.wire.batch cimport Batch, Event, ExtraKey, Item, free_batch, parse_batch

from kvfold.cext.wire.batch import KIND_NAMES


def read_batch(bytes payload not None):
    """Return a dict for each event that the index would see, or None for a malformed payload."""
    cdef Batch batch
    cdef size_t i
    memset(&batch, 0, sizeof(Batch))
    try:
        if not parse_batch(&batch, payload, len(payload)):
            return None
        events = <Event *>batch.events.items
        return [each for i in range(batch.events.count) for each in _unmerged(&batch, events + i)]
    finally:
        free_batch(&batch)


cdef bytes _copy(Item text):
    return text.data[:text.value] if text.value else b""


cdef list _unmerged(const Batch *batch, const Event *event):
    whole = _describe(batch, event)
    return [whole | {"hashes": [each]} for each in whole["hashes"]] if event.merged else [whole]


cdef dict _describe(const Batch *batch, const Event *event):
    cdef size_t i
    cdef const ExtraKey *extras = <ExtraKey *>batch.extras.items + event.extras.first
    cdef const uint64_t *hashes = <uint64_t *>batch.hashes.items + event.hashes.first
    cdef const uint32_t *tokens = <uint32_t *>batch.tokens.items + event.tokens.first
    return {
        "type": <int>event.type,
        "hashes": [hashes[i] for i in range(event.hashes.count)],
        "parent": event.parent if event.has_parent else None,
        "tokens": [tokens[i] for i in range(event.tokens.count)],
        "lookahead": [tokens[event.tokens.count + i] for i in range(event.lookahead)],
        "block_size": event.block_size,
        "group": event.group,
        "window": event.window,
        "medium": event.medium,
        "has_lora_id": event.has_lora_id,
        "lora_name": _copy(event.lora_name),
        "cache_salt": _copy(event.cache_salt),
        "kind": KIND_NAMES[event.kind],
        "owner": event.owner,
        "extra_keys": [
            (extras[i].block, extras[i].offset, <int>extras[i].kind, _copy(extras[i].text))
            for i in range(event.extras.count)
        ],
    }

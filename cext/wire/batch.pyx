"""Parses a msgpack payload of KV events into flat C structs, without making Python objects.

It accepts what `decoder.decode_batch` accepts, and leaves error messages to that function. It is
more lenient only in values that it skips, where it limits no depth and checks no timestamp. It is
stricter only in its limits on events and bytes.
"""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcmp, memset, strlen

from kvfold.cext.base.machine cimport ALL_ONES, load_big_endian
from kvfold.cext.base.prompt cimport IMAGE_KEY, OPAQUE_KEY, TEXT_KEY
from kvfold.cext.base.vector cimport append

include "reader.pxi"


cdef enum Field:  # up to WINDOW, a field's number is its position in a BlockStored array
    IGNORED, HASHES, PARENT, TOKENS, BLOCK_SIZE, LORA_ID, MEDIUM, LORA_NAME, EXTRA_KEYS, GROUP
    KIND, WINDOW, LOCALITY, OWNERSHIP, SESSION, LOOKAHEAD, SALT, REQUEST_SALT, SPANS, METADATA

cdef enum:  # sets of fields
    STORED_REQUIRES = 1 << HASHES | 1 << TOKENS | 1 << BLOCK_SIZE
    REMOVED_REQUIRES = 1 << HASHES
    REMOVED_HAS = 1 << HASHES | 1 << MEDIUM | 1 << GROUP | 1 << LOCALITY | 1 << OWNERSHIP

cdef const char *NAMES[20]
NAMES[:] = [
    b"type", b"block_hashes", b"parent_block_hash", b"token_ids", b"block_size", b"lora_id",
    b"medium", b"lora_name", b"extra_keys", b"group_idx", b"kv_cache_spec_kind",
    b"kv_cache_spec_sliding_window", b"locality", b"ownership", b"session_id",
    b"lookahead_token_ids", b"cache_salt", b"request_cache_salt", b"mm_routing_spans", b"metadata",
]
cdef size_t NAME_SIZES[20]
NAME_SIZES[:] = [len(name) for name in NAMES]
cdef const char *KINDS[9]
KINDS[:] = [
    b"", b"full_attention", b"mla_attention", b"sink_full_attention", b"sliding_window",
    b"sliding_window_mla", b"chunked_local_attention", b"mamba", b"unknown",
]
KIND_NAMES = tuple([name.decode() for name in KINDS])

cdef uint64_t max_events = 1 << 20  # in a batch: each takes far more room parsed than sent
cdef size_t max_bytes = 32 << 20  # a busy step of a hybrid model sends about one MiB
MAX_EVENTS, MAX_PAYLOAD_BYTES = max_events, max_bytes


cdef int parse_batch(Batch *batch, const uint8_t *payload, size_t size) except -1 nogil:
    """Replace the batch's contents by the payload's. Return whether it was well formed."""
    batch.events.count = batch.hashes.count = batch.tokens.count = batch.extras.count = 0
    # An event points into these even when they are empty, and C has no arithmetic on NULL.
    append(&batch.events, 0, sizeof(Event))
    append(&batch.hashes, 0, sizeof(uint64_t))
    append(&batch.tokens, 0, sizeof(uint32_t))
    append(&batch.extras, 0, sizeof(ExtraKey))
    cdef Reader reader = Reader(payload, payload + size, False)
    cdef uint64_t fields = read_count(&reader, ARRAY)
    if fields < 2 or read_item(&reader).kind not in (FLOAT, UNSIGNED, NEGATIVE):
        return False
    cdef uint64_t events = read_count(&reader, ARRAY)
    cdef const uint8_t *start
    if events > max_events or size > max_bytes:
        return False
    while events and not reader.failed:
        start = reader.at
        _read_event(&reader, batch)
        events -= 1 + _merge_removals(&reader, batch, start, events - 1)
    if fields > 2:
        if not skip_nil(&reader):
            read_unsigned(&reader, 31)
        skip(&reader, fields - 3)
    return not reader.failed and reader.at == reader.end


cdef void free_batch(Batch *batch) noexcept nogil:
    free(batch.events.items)
    free(batch.hashes.items)
    free(batch.tokens.items)
    free(batch.extras.items)


cdef int _read_event(Reader *reader, Batch *batch) except -1 nogil:
    cdef Event *event = <Event *>append(&batch.events, 1, sizeof(Event))
    cdef Item header = read_item(reader)
    cdef Reader extra_keys, lookahead  # read last, since they depend on other fields
    cdef uint32_t seen = 0, required = 0
    cdef uint64_t i
    cdef Field field
    memset(event, 0, sizeof(Event))
    if header.kind not in (ARRAY, MAP) or header.value == 0:
        fail(reader)
        return 0
    event.type = _event_type(reader, header)

    for i in range(header.value):
        if header.kind == MAP:
            field = _named_field(event.type, read_value(reader))
        else:
            field = _positioned_field(event.type, i, reader)
        if field != IGNORED and seen >> field & 1:
            fail(reader)
        seen |= 1 << field
        if field == EXTRA_KEYS:
            extra_keys = reader[0]
        elif field == LOOKAHEAD:
            lookahead = reader[0]
        _read_field(reader, batch, event, field)

    if event.type in (STORED, REMOVED):
        required = STORED_REQUIRES if event.type == STORED else REMOVED_REQUIRES
    if seen & required != required:
        fail(reader)
    if seen >> EXTRA_KEYS & 1 and not reader.failed and not skip_nil(&extra_keys):
        _read_extra_keys(&extra_keys, batch, event)
        if extra_keys.failed:
            fail(reader)
    if seen >> LOOKAHEAD & 1 and not reader.failed and not skip_nil(&lookahead):
        _read_lookahead(&lookahead, batch, event)
    return 0


cdef Py_ssize_t _merge_removals(
    Reader *reader, Batch *batch, const uint8_t *start, size_t limit
) except -1 nogil:
    """Merge the next removals that differ only in hash (vLLM sends one a block). Count them."""
    cdef Event *last = <Event *>batch.events.items + batch.events.count - 1
    cdef size_t size = reader.at - start
    cdef uint64_t value
    if reader.failed or last.type != REMOVED or last.hashes.count != 1:
        return 0
    while last.merged < limit and read_repeat(reader, start, size, last.hash_at, &value):
        (<uint64_t *>append(&batch.hashes, 1, sizeof(uint64_t)))[0] = value
        last.merged += 1
    last.hashes.count += last.merged
    return last.merged


cdef inline bint _is(Item item, const char *word) noexcept nogil:
    return is_text(item) and item.value == strlen(word) and not memcmp(item.data, word, item.value)


cdef EventType _event_type(Reader *reader, Item header) noexcept nogil:
    """Return the event's type. It looks ahead, since in a map the type need not come first."""
    cdef Reader ahead = reader[0]
    cdef uint64_t _
    if header.kind == MAP:
        for _ in range(header.value):
            if _is(read_value(&ahead), b"type"):
                break
            skip(&ahead, 1)
        else:
            fail(&ahead)
    cdef Item name = read_text(&ahead)
    if ahead.failed:
        fail(reader)
    if _is(name, b"BlockStored"):
        return STORED
    if _is(name, b"BlockRemoved"):
        return REMOVED
    return CLEARED if _is(name, b"AllBlocksCleared") else UNKNOWN_TYPE


cdef Field _named_field(EventType type, Item key) noexcept nogil:
    cdef int field
    if type in (STORED, REMOVED) and is_text(key):
        for field in range(METADATA + 1):
            if key.value == NAME_SIZES[field] and not memcmp(key.data, NAMES[field], key.value):
                return <Field>field if type == STORED or REMOVED_HAS >> field & 1 else IGNORED
    return IGNORED


cdef Field _positioned_field(EventType type, uint64_t position, Reader *reader) noexcept nogil:
    if type == REMOVED and 1 <= position <= 3:
        return HASHES if position == 1 else MEDIUM if position == 2 else GROUP
    if type != STORED or position > WINDOW:
        return IGNORED
    return METADATA if position == LORA_NAME and next_kind(reader[0]) == MAP else <Field>position


cdef int _read_field(Reader *reader, Batch *batch, Event *event, Field field) except -1 nogil:
    cdef Item item
    if not STORED_REQUIRES >> field & 1 and skip_nil(reader):
        return 0
    if field == HASHES:
        _read_hashes(reader, batch, event)
    elif field == PARENT:
        event.has_parent = True
        event.parent = _read_hash(reader)
    elif field == TOKENS:
        _read_tokens(reader, batch, event)
    elif field == BLOCK_SIZE:
        event.block_size = <uint32_t>read_unsigned(reader, 31)
    elif field == GROUP:
        event.has_group = True
        event.group = <uint32_t>read_unsigned(reader, 31)
    elif field == WINDOW:
        event.window = <uint32_t>read_unsigned(reader, 31)
    elif field == LORA_ID:
        item = read_item(reader)
        event.has_lora_id = item.value != 0  # vLLM numbers adapters from 1
        if item.kind not in (UNSIGNED, NEGATIVE):
            fail(reader)
    elif field == MEDIUM:
        _read_medium(reader, event)
    elif field == OWNERSHIP:
        item = read_text(reader)
        event.owner = ENGINE if not item.value else KVCR if _is(item, b"kvcr") else UNKNOWN_OWNER
    elif field == LORA_NAME:
        event.lora_name = read_text(reader)
    elif field == KIND:
        event.kind = _kind(read_text(reader))
    elif field == SALT:
        event.cache_salt = read_text(reader)
    elif field == METADATA:
        _read_metadata(reader, event)
    else:
        _check_field(reader, field)
    return 0


cdef void _check_field(Reader *reader, Field field) noexcept nogil:
    """Check and skip a field whose value is not needed now."""
    cdef uint64_t count, _, _token
    if field in (LOCALITY, SESSION, REQUEST_SALT):
        read_text(reader)
    elif field == SPANS:
        skip(reader, read_count(reader, ARRAY))
    elif field == LOOKAHEAD:
        for _ in range(read_count(reader, ARRAY)):
            if not skip_nil(reader):
                for _token in range(read_count(reader, ARRAY)):
                    _read_token(reader)
    elif field == EXTRA_KEYS and next_kind(reader[0]) == ARRAY:
        count = read_count(reader, ARRAY)
        skip(reader, count - skip_nils(reader, count))
    else:
        skip(reader, 1)


cdef inline uint64_t _read_hash(Reader *reader) noexcept nogil:
    """Return a block hash as 64 bits. vLLM's integer form is its digest's last eight bytes."""
    cdef Item item = read_item(reader)
    if item.kind == BINARY and item.value:
        return big_endian(item.data, item.value)
    return item.value if item.kind in (UNSIGNED, NEGATIVE) else fail(reader).value


cdef int _read_hashes(Reader *reader, Batch *batch, Event *event) except -1 nogil:
    event.hashes = Range(batch.hashes.count, read_count(reader, ARRAY))
    cdef uint64_t *hashes = <uint64_t *>append(&batch.hashes, event.hashes.count, sizeof(uint64_t))
    cdef size_t i
    event.hash_at = reader.at
    for i in range(read_words(reader, hashes, event.hashes.count), event.hashes.count):
        hashes[i] = _read_hash(reader)
    return 0


cdef inline uint32_t _read_token(Reader *reader) noexcept nogil:
    """Return a token id. SGLang's 63-bit image ids become ids that no vocabulary has."""
    cdef uint64_t token = read_unsigned(reader, 63)
    return <uint32_t>(token % 0x7fffffff + 0x80000000ULL if token >> 32 else token)


cdef int _read_tokens(Reader *reader, Batch *batch, Event *event) except -1 nogil:
    cdef size_t count = read_count(reader, ARRAY)
    event.tokens = Range(batch.tokens.count, count)
    cdef uint32_t *tokens = <uint32_t *>append(&batch.tokens, count, sizeof(uint32_t))
    cdef size_t done = read_small_integers(reader, tokens, count)
    cdef uint32_t following = 0
    while done < count and not reader.failed:
        if next_kind(reader[0]) == ARRAY:
            if read_count(reader, ARRAY) != 2:
                fail(reader)
            tokens[done] = _read_token(reader)
            following = _read_token(reader)
            event.paired = event.lookahead = True
        else:
            tokens[done] = _read_token(reader)
        done += 1
    if event.paired:
        (<uint32_t *>append(&batch.tokens, 1, sizeof(uint32_t)))[0] = following
    return 0


cdef int _read_lookahead(Reader *reader, Batch *batch, Event *event) except -1 nogil:
    """Keep the last block's lookahead tokens. Those of other blocks are in `tokens` already."""
    cdef uint64_t lists = read_count(reader, ARRAY), number, count, i
    cdef uint32_t *tokens
    if event.paired or not event.tokens.count:
        return 0
    for number in range(lists):
        count = 0 if skip_nil(reader) else read_count(reader, ARRAY)
        event.misaligned |= number > 0 and count != event.lookahead
        event.lookahead = <uint32_t>count
        batch.tokens.count = event.tokens.first + event.tokens.count
        tokens = <uint32_t *>append(&batch.tokens, count, sizeof(uint32_t))
        for i in range(count):
            tokens[i] = _read_token(reader)
    event.misaligned |= event.lookahead > 0 and lists != event.hashes.count
    return 0


cdef void _read_metadata(Reader *reader, Event *event) noexcept nogil:
    cdef uint64_t _
    for _ in range(read_count(reader, MAP)):
        if not _is(read_value(reader), b"cache_salt"):
            skip(reader, 1)
        elif not skip_nil(reader):
            event.cache_salt = read_text(reader)


cdef int _read_extra_keys(Reader *reader, Batch *batch, Event *event) except -1 nogil:
    cdef uint64_t lists = read_count(reader, ARRAY), block, number
    cdef ExtraKey extra
    event.extras.first = batch.extras.count
    for block in range(skip_nils(reader, lists), lists):
        if skip_nil(reader):
            continue
        for number in range(read_count(reader, ARRAY)):
            if _read_extra_key(reader, &extra) and not (number == 0 and _is_adapter(&extra, event)):
                extra.block = block
                (<ExtraKey *>append(&batch.extras, 1, sizeof(ExtraKey)))[0] = extra
    event.extras.count = batch.extras.count - event.extras.first
    event.misaligned = event.extras.count and lists != event.hashes.count
    return 0


cdef bint _read_extra_key(Reader *reader, ExtraKey *extra) noexcept nogil:
    """Read one extra key. Return False if it only repeats an image from an earlier block."""
    cdef Reader inside = reader[0]
    cdef Item key = read_value(reader), offset
    extra[0] = ExtraKey(0, 0, OPAQUE_KEY, Item(NIL, 0, NULL))
    if is_text(key):
        extra.kind, extra.text = TEXT_KEY, key
    elif key.kind == ARRAY and read_count(&inside, ARRAY) == 2:
        key = read_value(&inside)
        offset = read_value(&inside)
        if is_text(key) and offset.kind in (UNSIGNED, NEGATIVE):
            extra.kind, extra.text, extra.offset = IMAGE_KEY, key, offset.value
            return offset.kind == UNSIGNED
    return True


cdef bint _is_adapter(const ExtraKey *extra, const Event *event) noexcept nogil:
    cdef size_t size = event.lora_name.value
    return (
        extra.kind == TEXT_KEY
        and 0 < size == extra.text.value
        and not memcmp(extra.text.data, event.lora_name.data, size)
    )


cdef uint32_t _kind(Item name) noexcept nogil:
    cdef int kind
    for kind in range(UNKNOWN_KIND):
        if _is(name, KINDS[kind]):
            return kind
    return UNKNOWN_KIND


cdef void _read_medium(Reader *reader, Event *event) noexcept nogil:
    cdef Item name = read_text(reader)
    cdef uint8_t lower[16]
    cdef size_t i
    event.medium = UNKNOWN_MEDIUM
    if name.value > sizeof(lower):
        return
    for i in range(name.value):
        lower[i] = name.data[i] + 32 * (c"A" <= name.data[i] <= c"Z")
    name.data = lower
    event.pinned = _is(name, b"cpu_pinned")
    if name.value == 0 or _is(name, b"gpu"):
        event.medium = GPU
    elif event.pinned or _is(name, b"cpu"):
        event.medium = CPU
    elif _is(name, b"storage") or _is(name, b"fs") or _is(name, b"obj"):
        event.medium = STORAGE
    elif _is(name, b"disk") or _is(name, b"external"):
        event.medium = STORAGE

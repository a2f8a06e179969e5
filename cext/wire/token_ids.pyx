"""Reads token ids straight into arrays, since making Python ints costs more than the lookup."""

import array

from cpython cimport array
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport UINT32_MAX, int32_t, int64_t, uint8_t, uint16_t, uint64_t
from libc.string cimport memmove

from kvfold.cext.base.machine cimport load_big_endian, reverse_bytes, trailing_zeros
from kvfold.cext.base.prompt cimport packed
from kvfold.cext.wire.id_blocks cimport read_blocks

cdef array.array NO_TOKENS = array.array("I")


cdef struct Run:  # of ids with commas between them
    const uint8_t *at
    const uint8_t *end  # a comma or the bracket, at which any scan of digits or spaces stops
    unsigned int *out


cdef struct Tensor:  # DLPack's DLTensor
    const char *data
    int32_t device_type, device_id, dimensions
    uint8_t type_code, bits
    uint16_t lanes
    const int64_t *shape
    const int64_t *strides
    uint64_t byte_offset


def pack_tensor(tensor):
    """Return a DLPack vector of int64 ids in main memory as an array; None for other tensors."""
    capsule = tensor.__dlpack__()
    cdef const Tensor *view = <Tensor *>PyCapsule_GetPointer(capsule, "dltensor")
    if (view.device_type, view.dimensions, view.type_code, view.bits) != (1, 1, 0, 64):
        return None
    if view.lanes != 1 or (view.strides and view.strides[0] != 1):
        return None
    cdef array.array ids = array.clone(NO_TOKENS, view.shape[0], zero=False)
    cdef const int64_t *wide = <const int64_t *>(view.data + view.byte_offset)
    cdef unsigned int *out = ids.data.as_uints
    cdef Py_ssize_t i, count = view.shape[0]
    for i in range(count):
        out[i] = <unsigned int>wide[i]
    return ids


def pack_ids(ids):
    """Return `array("I", ids)`, several times faster than that call."""
    return packed(ids, NO_TOKENS)


def read_ids(bytes text not None, Py_ssize_t start):
    """Return the JSON array whose "[" is just before `start`, and the offset after its "]".

    Return None unless it is valid JSON with one or more plain integers from 0 to 2**32 - 1.
    """
    cdef Py_ssize_t stop = text.find(b"]", start)
    if start < 0 or stop < 0:
        return None
    cdef const uint8_t *data = text
    # With its comma an id takes two bytes or more.
    cdef array.array ids = array.clone(NO_TOKENS, (stop - start + 1) // 2, zero=False)
    cdef unsigned int *out = ids.data.as_uints
    cdef unsigned int *second_out = out
    cdef Run first = Run(data + start, data + stop, out)
    while first.at < data + start + 8 and _read_short(&first):
        pass
    if first.at >= data + start + 8:
        read_blocks(&first.at, first.end, &first.out)
    start = first.at - data
    cdef Run second = Run(first.at, first.end, out)
    cdef Py_ssize_t middle = text.find(b",", (start + stop) // 2, stop)
    if middle >= 0:  # each id must wait for the length of the last, so read two halves together
        second_out = first.out + (middle - start + 1) // 2
        first.end, second.at, second.out = data + middle, data + middle + 1, second_out
        while _read_short(&first) & _read_short(&second):
            pass
        if not _read_rest(&second):
            return None
    if not _read_rest(&first):
        return None
    memmove(first.out, second_out, (second.out - second_out) * sizeof(out[0]))
    array.resize(ids, (first.out - out) + (second.out - second_out))
    return ids, stop + 1


cdef inline bint _read_rest(Run *run) noexcept:
    cdef uint64_t value
    cdef const uint8_t *first
    while True:
        while _read_short(run):
            pass
        _skip_space(run)
        first, value = run.at, 0
        while c"0" <= run.at[0] <= c"9" and value <= UINT32_MAX:
            value = 10 * value + run.at[0] - c"0"
            run.at += 1
        if run.at == first or value > UINT32_MAX or (first[0] == c"0" and run.at - first > 1):
            return False
        run.out[0] = value
        run.out += 1
        _skip_space(run)
        if run.at == run.end or run.at[0] != c",":
            return run.at == run.end
        run.at += 1


cdef inline void _skip_space(Run *run) noexcept:
    while run.at[0] in b" \t\n\r":
        run.at += 1


cdef inline bint _read_short(Run *run) noexcept:
    """Read up to seven digits and a comma as one word, since no branch predicts the length."""
    cdef const uint8_t *at = run.at
    if at[0] == c" ":
        at += 1
    if run.end - at < 8:
        return False
    cdef uint64_t word = reverse_bytes(load_big_endian(at)) ^ 0x3030303030303030ULL
    cdef uint64_t others = ((word + 0x7676767676767676ULL) | word) & 0x8080808080808080ULL
    cdef int bits = trailing_zeros(others | 0x8000000000000000ULL) & 56  # of the digits
    if not bits or at[bits >> 3] != c"," or (at[0] == c"0" and bits > 8):
        return False
    word = (word << (64 - bits)) * (10 << 8 | 1) >> 8 & 0x00ff00ff00ff00ffULL
    word = word * (100 << 16 | 1) >> 16 & 0x0000ffff0000ffffULL
    run.out[0] = word * (10_000ULL << 32 | 1) >> 32
    run.at, run.out = at + (bits >> 3) + 1, run.out + 1
    return True

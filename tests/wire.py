"""Events as engines send them."""

import msgpack

BLOCK = 16
CLEARED = {"type": "AllBlocksCleared"}


def batch(*events, ts=1.0, dp_rank=0):
    return msgpack.packb([ts, list(events), dp_rank])


def stored(hashes, tokens=(), parent=None, block_size=BLOCK, **fields):
    return {
        "type": "BlockStored",
        "block_hashes": list(hashes),
        "parent_block_hash": parent,
        "token_ids": list(tokens),
        "block_size": block_size,
        **fields,
    }


def offloaded(hashes, medium="CPU", **fields):
    """The hash-only store of an offloading connector."""
    return stored(hashes, block_size=0, medium=medium, **fields)


def removed(hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), **fields}


def group(group_idx, kind="full_attention", window=None):
    """The fields that say which group a store is of."""
    return {
        "group_idx": group_idx,
        "kv_cache_spec_kind": kind,
        "kv_cache_spec_sliding_window": window,
    }


def tokens(blocks, start=1000):
    return list(range(start, start + blocks * BLOCK))


def prompt(blocks, start=1000):
    """One token longer than `tokens`, so that all the blocks can hit."""
    return [*tokens(blocks, start), 7]

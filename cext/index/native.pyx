"""The index's extension module: `PrefixTable`, `IndexWriter` and the lookup.

Its parts are compiled together, so that the compiler can inline across them. They share these
imports. Each part uses only those before it, and none of their names that begin with "_".
"""

import array

cimport cython
from cpython cimport PyObject, array
from libc.stdint cimport UINT16_MAX, UINT32_MAX, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc, qsort
from libc.string cimport memcmp, memmove, memset

from kvfold.cext.base.machine cimport *
from kvfold.cext.base.memory cimport *
from kvfold.cext.base.prompt cimport *
from kvfold.cext.base.vector cimport *
from kvfold.cext.wire.batch cimport *

from ..wire.batch import KIND_NAMES

cdef array.array NO_TOKENS = array.array("I")

include "../base/table.pxi"
include "../base/prefix_hash.pxi"
include "prefix_table.pxi"
include "events.pxi"
include "pools.pxi"
include "blocks.pxi"
include "link.pxi"
include "assume.pxi"
include "orphans.pxi"
include "invalidate.pxi"
include "cap.pxi"
include "snapshot.pxi"
include "stores.pxi"
include "writer.pxi"
include "lookup.pxi"
include "runs.pxi"

"""The part of scheduling that every request takes: its hits, its costs and its assignment.

router/scheduling/scheduler.py has the rest. These parts are compiled together, and each uses only
those before it.
"""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport INFINITY, log1p

from kvfold.cext.cost.load cimport Prefill, TargetLoad, Totals, work_of
from kvfold.cext.cost.prefixes cimport Branches, PrefixCounts, Prefixes

from .terms import Cost


cdef struct Constants:  # of router/scheduling/constants.py, by their names there
    double ATTENTION_TOKENS, RECOMPUTE_WEIGHT, MIN_LOAD_WORK, MIN_LOSS, STALL_WEIGHT
    double DECODE_WEIGHT, SHORT_BACKLOG, FULL_WEIGHT, COPY_DISCOUNT, PAID_DISCOUNT
    long HOT_REQUESTS, RECENT_PROMPTS, BRANCHES_PER_COPY, SHORT_PROMPT, MIN_BRANCHES
    double TURNOVER_STEP, TURNOVER_GAP, AFFINITY_SHARE, FIRST_TYPICAL_TOKENS, TYPICAL_MEMORY
    double STEP_WORK, AGEING, LONG_WORK, PLAN_TTL_S
    long LONG_QUEUE, OVERLOAD_QUEUE, DEEP_QUEUE


include "costs.pxi"
include "lookup.pxi"
include "request.pxi"
include "planner.pxi"

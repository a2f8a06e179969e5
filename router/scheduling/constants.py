"""Every constant of the routing policy, those of cext/cost too. docs/routing.md has the reasons.

Work is measured in tokens of prefill.
"""

# The terms of a cost.
ATTENTION_TOKENS = 50_000  # a whole prompt of this length costs twice as much a token
RECOMPUTE_WEIGHT = 6.0  # a recomputed or loaded prefix also takes cache space from others
MIN_LOAD_WORK = 0.2  # of a token with a measured rate: a quick load takes as much cache space
MIN_LOSS = 0.08  # of the hit; it keeps a short conversation on the pod that caches it
STALL_WEIGHT = 0.05  # what a prefill costs each request that it stalls
DECODE_WEIGHT = 0.04  # what a token of context costs the others in its batch
SHORT_BACKLOG = 2048.0  # the rest of a backlog counts twice: adding to it delays those that follow
FULL_WEIGHT = 8.0  # of the time since a reply ended on a full pod: those that are left are long

# Hot prefixes, which are copied to more pods.
HOT_REQUESTS = 8  # a prefix that so many other unfinished requests share is hot
COPY_DISCOUNT = 0.5  # of the prefill that makes a copy of it
RECENT_PROMPTS = 1024  # among which branches are counted
BRANCHES_PER_COPY = 8  # so many new conversations on a prefix pay for one copy in full
PAID_DISCOUNT = 1.01  # just over all of it, so that among idle pods the copy is made

# Turnover: the share of a cache that recent requests have replaced.
TURNOVER_S = 3.0  # in which a request's part in it falls to 1/e
TURNOVER_STEP = 0.02  # a smaller difference breaks no tie
TURNOVER_GAP = 0.1  # from here on, new conversations take a copy of their prefix elsewhere
SHORT_PROMPT = 4096  # tokens; for longer prompts, turnover gained nothing on any trace
MIN_BRANCHES = 2  # that show a prefix to be one on which conversations start

# Pulls between nodes.
MIN_PULL_TOKENS = 256  # a shorter gain is not worth the round trips

# Session affinity, where the index cannot tell.
AFFINITY_SHARE = 0.5  # of a prompt, taken as cached on its conversation's pod
MAX_CONVERSATIONS = 50_000  # whose pod is remembered; about 10 MB

# Estimates of a target's load.
FIRST_SPEED = 40_000.0  # work a second: a fast GPU's, so that an unknown pod delays little
FIRST_TIMED_S = 0.003  # the weight of that guess, which one measured prefill outweighs
SPEED_MEMORY = 0.99  # the weight that past prefills keep at each new one
MIN_TIMED_S = 0.05  # a quicker first token is mostly overhead, and says little of speed
OVERDUE_FACTOR = 2.0  # a prefill that takes so many times its estimate is stuck, or ended unseen
FIRST_TYPICAL_TOKENS = 1000.0  # the prompt of an external request, until ours have been seen
TYPICAL_MEMORY = 0.99  # the weight that past prompts keep in that typical length
MAX_RESERVE = 512.0  # tokens of cache for a new request's reply, until a reading shows them
READING_TTL_S = 5.0  # several polls of /metrics; after that, a reading says nothing

# The queue.
STEP_WORK = 8192  # what an engine prefills in one step; within it, order makes no difference
AGEING = 0.1  # seconds of prefill that a queued request is forgiven for each second it waits
LONG_WORK = 4096  # beyond this, a prefill's place in the queue grows only with its logarithm
TICK_S = 0.05  # between dispatches, while anything is queued
MAX_RECOSTED = 32  # queued requests whose costs one dispatch computes again
PLAN_TTL_S = 0.1  # after which a queued request's costs are computed again
LONG_QUEUE = 32  # requests; beyond this, an arrival does not set off a dispatch
GATHER_S = 0.005  # with a long queue, all that happens in this time shares one dispatch
OVERLOAD_QUEUE = 4  # requests a target; from here on, the mean wait matters more than the longest
DEEP_QUEUE = 8  # requests a target; from here on, full steps matter more than their order
FIRST_RECHECK_S = 0.02  # before the index is asked how far an unstreamed prefill has got
RECHECK_BACKOFF = 1.5  # so that a long reply costs only a few lookups
MAX_RECHECK_S = 1.0

# Fair shares among tenants.
CACHED_WORK = 0.1  # a cached token needs no prefill, but takes memory
OUTPUT_WORK = 4.0  # an output token, over a prompt's token at the same place
FIRST_REPLY_TOKENS = 256.0  # the length of a reply, until a tenant's have been seen
REPLY_MEMORY = 0.95  # the weight that past replies keep in the mean
MAX_LEAD = 200_000.0  # work that a tenant must make up for, at most, after it has passed others
MAX_IN_TURN = 64  # of a tenant's queued requests, those whose turns one dispatch works out
GATHER_REQUESTS = 1024  # queued, for each `GATHER_S`; a dispatch takes time for each of them

# An engine's room for tenants' requests.
FULL_WORK = 8192.0  # what it costs to wait for a reply to end
PEAK_MEMORY = 0.4  # the weight that a higher estimate of memory in use keeps at each reading
GROWTH_TOKENS = 50  # that a reply may grow by between two readings
OTHERS_WEIGHT = 0.9  # of the load that this gateway did not send
FIRST_WINDOW = 8  # streams that may await their first token, beyond what an engine has ever run
SHORT_REPLY_TOKENS = 32  # a shorter reply makes way soon enough without that window
SPARE_MEMORY = 0.1  # with more of the cache free, a request does not wait for memory
LIMIT_READINGS = 4, 32, 256  # before each test of a limit on sequences; the last one repeats

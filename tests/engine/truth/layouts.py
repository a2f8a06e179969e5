"""The cache layouts, each a recipe for one pod.

A recipe takes a random source, a small block size `b`, and `n`, which is 1, 2 and 3 for a log's
three pods.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Group:
    kind: str  # as events spell it
    block: int
    span: int = 0  # tokens in the window, the attention chunk or the sink


@dataclass(frozen=True)
class Layout:
    groups: list[Group]
    shuffled: bool = True  # the pod draws its own order of the groups
    retention: int | None = 0  # in aligned hit lengths; None keeps every block
    unit: int | None = None  # the hash unit, where it is finer than every block
    junctions: bool = False  # Mamba saves a state inside a block where two prompts part
    lookahead: int = 0
    keys: bool = False  # the traffic has adapters, salts and images
    cpu_chunk: int = 0  # blocks in a CPU chunk; 0 for no CPU tier
    described: bool = False  # CPU events carry tokens
    reset_cpu: bool = False


def full(block, kind="full_attention"):
    return Group(kind, block)


def window(r, block, kind="sliding_window"):
    return Group(kind, block, r.randint(1, 5) * block + r.choice([-1, 0, 0, 1, 2, block // 2]))


def local(r, block):
    return Group("chunked_local_attention", block, r.randint(2, 8) * block)


def mamba(block):
    return Group("mamba", block)


def sparse(r, *groups, **options):
    """Groups of which some skip blocks, under any kind of retention. Mamba allows no period."""
    retention = r.choice([0, None, r.randint(2, 4)])
    is_refused = retention and any(group.kind == "mamba" for group in groups)
    return Layout(list(groups), retention=0 if is_refused else retention, **options)


def vary(name, options):
    """The named recipe, with some of its settings replaced."""
    base = LAYOUTS[name]
    return lambda r, b, n: replace(base(r, b, n), **options(r, n))


LAYOUTS = {
    "full": lambda r, b, n: Layout([full(b * n)]),
    "mla": lambda r, b, n: Layout([full(b * n, "mla_attention")]),
    "sink": lambda r, b, n: Layout([Group("sink_full_attention", b, b * n)]),
    "window-mla": lambda r, b, n: sparse(
        r, window(r, b, "sliding_window_mla"), full(b * n, "mla_attention")
    ),
    "window": lambda r, b, n: sparse(r, full(b), *(window(r, b) for _ in range(n))),
    "window-finer": lambda r, b, n: sparse(r, window(r, b), full(b * (n + 1))),
    "window-coarser": lambda r, b, n: sparse(r, window(r, b * (n + 1)), full(b)),
    "window-coprime": lambda r, b, n: sparse(r, window(r, b * 2), full(b * 3)),
    "mamba": lambda r, b, n: sparse(r, mamba(b * n), full(b * n)),
    "mamba-windows": lambda r, b, n: sparse(r, window(r, b), window(r, b), mamba(b), full(b)),
    # A window shortens a hit that Mamba has accepted to one that it refuses: a second round.
    "rounds": lambda r, b, n: Layout(
        [mamba(b * 4), window(r, b), window(r, b * 2), full(b)], shuffled=False
    ),
    "local": lambda r, b, n: Layout([local(r, b), full(b)]),
    # Hits that end inside a block. The full group announces a partial block's parent, or none does.
    "partial-known": lambda r, b, n: sparse(r, mamba(b * 2**n), full(b)),
    "partial-window": lambda r, b, n: sparse(r, mamba(b * 2**n), window(r, b), full(b)),
    "partial-unknown": lambda r, b, n: sparse(r, mamba(b * 2**n), full(b * 2**n), unit=b),
    # Partial blocks are announced but never hit, as they are in window-finer too.
    "partial-unused": lambda r, b, n: sparse(
        r, mamba(b * 4), window(r, b * 2), window(r, b), full(b * 4)
    ),
    "partial-unused-full": lambda r, b, n: sparse(r, mamba(b), full(b * (n + 1))),
    "window-only-sparse": lambda r, b, n: Layout([window(r, b)]),
    "window-only-dense": lambda r, b, n: Layout([window(r, b)], retention=None),
    "window-only-periodic": lambda r, b, n: Layout([window(r, b)], retention=r.randint(3, 9)),
    "mamba-only": lambda r, b, n: Layout([mamba(b)], retention=[0, None, 0][n - 1]),
}
LAYOUTS["partial-junctions"] = vary("partial-unknown", lambda r, n: {"junctions": True})
for name in (
    *("full", "window", "window-finer", "mamba"),
    *("partial-known", "partial-window", "partial-unknown"),
):
    LAYOUTS[f"{name}-lookahead"] = vary(name, lambda r, n: {"lookahead": n})
for name in ("full", "window", "window-finer", "window-coarser", "local", "mamba"):
    LAYOUTS[f"offload-{name}"] = vary(name, lambda r, n: {"cpu_chunk": n})
for name in ("full-lookahead", "window-lookahead", "mamba-lookahead"):
    LAYOUTS[f"offload-{name}"] = vary(name, lambda r, n: {"cpu_chunk": r.randint(1, 3)})
for name in ("partial-known", "partial-unknown"):
    LAYOUTS[f"offload-{name}"] = vary(name, lambda r, n: {"cpu_chunk": 1})
for name in [name for name in LAYOUTS if name.startswith("offload-")]:
    LAYOUTS[f"{name}-described"] = vary(name, lambda r, n: {"described": True})
LAYOUTS["offload-reset"] = vary("offload-full", lambda r, n: {"reset_cpu": True})
for name in (
    *("full", "window", "full-lookahead", "window-lookahead"),
    *("partial-known", "partial-known-lookahead", "partial-unknown", "offload-full-described"),
):
    LAYOUTS[f"{name}-keys"] = vary(name, lambda r, n: {"keys": True})

"""The labels that the text and the HTML share."""

from collections.abc import Iterator
from typing import NamedTuple

from ..log.times import EPOCH_S, describe_moment, describe_span
from .findings import Findings, ReturnTime


class Share(NamedTuple):
    key: str
    tokens: int
    ratio: float
    meaning: str

    @property
    def name(self) -> str:
        return self.key.replace("_", " ")


def scope(found: Findings) -> str:
    """Return what the report covers, as a sentence."""
    pods = counted(len({each.pod for each in found.pods}), "pod")
    traffic = (
        f"{counted(found.requests, 'request')} with {found.prompt_tokens or 0:,} prompt tokens"
    )
    span = f", over {describe_span(found.duration_s)}" if found.duration_s else ""
    is_date = EPOCH_S < found.start < 100 * EPOCH_S
    since = f" from {describe_moment(found.start)[:16].replace('T', ' ')}" if is_date else ""
    what = traffic + f" on {pods}" * bool(found.pods) if found.requests else f"The events of {pods}"
    return f"{what}{span}{since}."


def shares(found: Findings) -> list[Share]:
    """Return the four classes of prompt tokens, or for events alone, three of stored tokens."""
    stored = found.stored
    rows = [
        ("first_time", stored.first_time, "No pod had computed them before."),
        ("same_pod", stored.same_pod, "The same pod computed them again."),
        ("other_pod", stored.other_pod, "Another pod had computed them last."),
    ]
    if found.prompt_tokens:
        rows = [
            ("hit", found.hit or 0, "The pod had them cached."),
            ("first_sight", found.first_sight or 0, "No earlier prompt or reply had them."),
            ("elsewhere", found.elsewhere or 0, "Another pod had them cached."),
            ("evicted", found.evicted or 0, "They were seen before, but no pod had them."),
        ]
    total = sum(tokens for _, tokens, _ in rows)
    return [Share(key, n, n / total, meaning) for key, n, meaning in rows] if total else []


def return_times(found: Findings) -> Iterator[tuple[str, ReturnTime]]:
    """Yield each entry with its label."""
    before = ""
    for each in found.return_times:
        bound = each.up_to_s and describe_span(each.up_to_s)
        yield f"{before or 0} to {bound}" if bound else f"over {before}", each
        before = bound or ""


def size(tokens: int) -> str:
    """Return a number of tokens in at most four characters and a letter, such as 1.25M."""
    for unit, letter in ((10**9, "G"), (10**6, "M"), (10**3, "k")):
        if tokens >= unit * 0.9995:
            return f"{tokens / unit:.3g}{letter}"
    return str(tokens)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

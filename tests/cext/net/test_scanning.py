import re
import time

from hypothesis import given, settings
from hypothesis import strategies as st

from kvfold.cext.net.scanning import ChunkScanner, UsageScanner, has_any

MARKER = re.compile(rb'(?="(?:prompt|input|cached)_tokens")')
START = re.compile(rb'"usage"\s*:\s*\{')
REST = re.compile(rb"(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\}")
COUNT = re.compile(rb'"(\w+)_tokens"\s*:\s*(\d{1,10})\s*(?=[,}])')
NAMES = b"prompt cached completion input output cache_read_input cache_creation_input other".split()
PARTS = [b'"usage":{', b'"usage" : {', b"{", b"}", b",", b" ", b":", b"\n", b"\0", b"x" * 200]
PARTS += [b'"%b_tokens":%b' % (name, n) for name in NAMES for n in (b"0,", b" 71 }", b"99999", b"")]


def oracle(text):
    """What `counts` gives after one chunk."""
    at = max((found.start() for found in MARKER.finditer(text)), default=None)
    around = b"" if at is None else text[max(0, at - 512) : at + 512]
    starts = [found.end() for found in START.finditer(around)]
    if not (starts and (whole := REST.match(around, starts[-1]))):
        return None
    counts = {name: int(digits) for name, digits in COUNT.findall(whole[0])}
    cached = counts.get(b"cached", counts.get(b"cache_read_input"))
    if b"input" not in counts:
        return counts.get(b"prompt"), cached, counts.get(b"completion")
    parts = (b"input", b"cache_read_input", b"cache_creation_input")
    return sum(counts.get(part, 0) for part in parts), cached, counts.get(b"output")


def check(text):
    whole, cut = UsageScanner(), UsageScanner()
    whole.feed(200, text)
    assert (whole.counts(), whole.events) == (oracle(text), text.count(b"\n\n"))
    for at in range(0, len(text), 7):
        cut.feed(200, text[at : at + 7])
    assert cut.counts() == whole.counts() or b"data:" in text  # whose events are passed over


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PARTS), max_size=12))
def test_the_counts_are_those_that_regular_expressions_find(parts):
    check(b'{"usage":{%b}}' % b"".join(parts))


def test_a_marker_that_is_cut_reaches_as_far_back_as_a_whole_one():
    for spaces in range(490, 510):
        check(b'"usage":{%b"prompt_tokens":1}' % (b" " * spaces))


def test_any_of_several_parts_is_found():
    assert has_any(b"a\0bc", (b"x", b"bc"))
    assert not has_any(b"a\0bc", (b"ab", b"bcd"))


def test_a_steady_stream_is_read_now_and_then_and_no_comment_hides_its_progress():
    class Reader(ChunkScanner):
        def read(self, chunk):
            read.append(chunk)

    read, reader = [], Reader(UsageScanner())
    for chunk in b"1", b"2":
        reader.on_chunk(chunk)
    reader.is_steady, started = True, time.monotonic()
    for chunk in b": wait", *[b"3"] * 1000:
        reader.on_chunk(chunk)
    assert read[:4] == [b"1", b"2", b": wait", b"3"]
    assert len(read) <= 4 + (time.monotonic() - started) / 0.05
    time.sleep(0.06)
    reader.on_chunk(b"4")
    assert (read[-1], reader.last_bytes()) == (b"4", b"3334")

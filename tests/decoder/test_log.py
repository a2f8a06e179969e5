import codecs
import gzip

import msgspec
import pytest

from kvfold.decoder.lines import zstd
from kvfold.decoder.log import LogError, read_log
from kvfold.decoder.records import BatchRecord, PodRecord, Record
from tests.wire import batch

HEADER = b'{"kind":"header","format":"kvfold-log","version":1}\n'
POD = b'{"kind":"pod","pod":"a","model":"m","engine":"vllm"}\n'
BATCH = b'{"kind":"batch","t":1.5,"pod":"a","seq":0,"topic":"","payload":"AQI="}\n'
CLEAN = HEADER + POD + BATCH
RECORDS = [PodRecord("a", "m"), BatchRecord("a", 0, b"\x01\x02", 1.5)]


def read(tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    return [record for _, record in read_log(tmp_path / "log")]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        gzip.compress(CLEAN, mtime=0),
        zstd.compress(CLEAN),
        zstd.compress(HEADER + POD) + zstd.compress(BATCH),
        codecs.BOM_UTF8 + CLEAN.replace(b"\n", b"\r\n\r\n"),
        POD + b'{"kind":"weather","pod":7}\n' + BATCH.strip(),
        CLEAN.decode().encode("utf-16"),
    ],
    ids=["plain", "gzip", "zstd", "zstd frames", "windows", "unknown kind", "utf-16"],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == RECORDS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"not json", "malformed"),
        (b"\xff\xfe", "malformed"),
        (b"[]", "object"),
        (BATCH[:30], "cut short"),
        (b'{"kind":"restart"}', "either `pod` or `tier`"),
        (b'{"kind":"pod","pod":"b"}', "model"),
        (BATCH.replace(b"AQI=", b"!"), "payload"),
        (b'{"kind":"query","model":"m","tokens":[-1]}', "tokens"),
        (HEADER.replace(b"1", b"2"), "version 2"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    with pytest.raises(LogError, match=f"log, line 4: .*{cause}"):
        read(tmp_path, CLEAN + line + b"\n" + BATCH)


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_a_cut_archive_is_read_as_far_as_it_goes(tmp_path, compress, caplog):
    assert read(tmp_path, compress(CLEAN) + compress(BATCH * 99)[:14]) == RECORDS
    assert "log, after line 3: the archive is cut short" in caplog.text


@pytest.mark.parametrize("follows", [b"", b"\r\n", b"\0" * 99, CLEAN, b"\n" + CLEAN])
def test_a_last_line_may_be_cut_anywhere(tmp_path, follows, caplog):
    line = (
        '{"kind":"query","t":-1.5e3,"id":"é\\n","mm":[{"hash":"h","offset":1}],"x":true}'.encode()
    )
    for length in range(1, len(line)):
        caplog.clear()
        records = read(tmp_path, CLEAN + line[:length] + follows)
        assert records == RECORDS * (2 if CLEAN in follows else 1), line[:length]
        assert "line 4" in caplog.text


@pytest.mark.parametrize("joint", [b"", codecs.BOM_UTF8, b"\n" + codecs.BOM_UTF8])
@pytest.mark.parametrize("second", [CLEAN, POD + BATCH])
def test_logs_may_be_joined_with_cat(tmp_path, joint, second, caplog):
    assert read(tmp_path, CLEAN.strip() + joint + second) == RECORDS * 2
    assert not caplog.text


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_zeros_after_an_archive_lose_nothing(tmp_path, compress):
    assert read(tmp_path, compress(CLEAN) + bytes(4096)) == RECORDS


def test_archives_of_any_kind_and_size_may_be_joined(tmp_path):
    skippable, large = b"\x50\x2a\x4d\x18\1\0\0\0x", CLEAN + b"\n" * 3_000_000
    parts = gzip.compress(large), skippable, zstd.compress(large), gzip.compress(b""), CLEAN
    assert read(tmp_path, b"".join(parts)) == RECORDS * 3


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_a_damaged_archive_is_an_error(tmp_path, compress):
    with pytest.raises(LogError, match=r"log, after line 3: .*decompress"):
        read(tmp_path, compress(CLEAN) + compress(CLEAN)[:4] + b"\xff" * 99)


def test_a_batch_is_of_the_recorded_rank_or_else_of_its_own():
    assert BatchRecord("a", 0, batch(dp_rank=2)).rank() == 2
    assert BatchRecord("a", 0, batch(dp_rank=2), dp_rank=1).rank() == 1
    assert BatchRecord("a", 0, b"junk").rank() is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr("kvfold.decoder.lines.MAX_LINE_BYTES", len(BATCH))
    assert read(tmp_path, CLEAN.decode().encode(encoding)) == RECORDS
    with pytest.raises(LogError, match=f"line 4: it is over {len(BATCH)} bytes"):
        read(tmp_path, (CLEAN + b" " + BATCH).decode().encode(encoding))


def test_a_log_that_has_lost_its_line_ends_is_read_but_not_one_of_endless_cuts(tmp_path):
    assert read(tmp_path, CLEAN.replace(b"\n", b"\r") * 500) == RECORDS * 500
    with pytest.raises(LogError, match="line 1"):
        read(tmp_path, POD[:20] * 500)


@pytest.mark.parametrize("last", [b'{"kind":"pod","pod":"a}', b'{"kind":"pod","more":{}'])
def test_a_last_line_may_be_cut_just_after_a_brace(tmp_path, caplog, last):
    (tmp_path / "log").write_bytes(last)
    assert list(read_log(tmp_path / "log")) == []
    assert "cut short" in caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        rb'"more":{"payload":"AAAA"},"payload":"AQI="',
        rb'"a\"payload":"AAAA","payload":"AQI="',
        rb'"payload":"AAAA","p\u0061yload":"AQI="',
        rb'"payload":"\u0041QI="',
        rb'"payload": "AQI="',
        rb'"payload":""',
    ],
)
def test_a_payload_is_the_one_that_a_json_parser_finds(tmp_path, fields):
    line = b'{"kind":"batch","pod":"a","seq":0,%b}' % fields
    assert read(tmp_path, line) == [msgspec.json.decode(line, type=Record)]


@pytest.mark.parametrize("size", [1, 3, 7, 60])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_how_a_file_is_cut_into_reads_changes_no_line(tmp_path, monkeypatch, size, encoding):
    monkeypatch.setattr("kvfold.decoder.lines.READ_BYTES", size)
    content = CLEAN.replace(b"\n", b"\r\n\n").decode() + "é"
    (tmp_path / "log").write_bytes(content.encode(encoding))
    records = read_log(tmp_path / "log")
    assert [next(records)[1] for _ in RECORDS] == RECORDS
    with pytest.raises(LogError, match="line 7: "):
        next(records)

import os
from array import array

import pytest

from kvfold.decoder.log import LogError, read_log
from kvfold.decoder.log_file import LogFile
from kvfold.decoder.records import PodRecord, QueryRecord


def names_in(path):
    return [record.pod for _, record in read_log(path)]


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", b'{"kind":"header"'), ("a.GZ", b"\x1f\x8b"), ("a.zst", b"(\xb5")],
)
def test_a_log_is_private_and_readable_after_every_append(tmp_path, name, start):
    (path := tmp_path / name).touch(0o666)
    file, names = LogFile(path), [str(number) for number in range(10_000)]
    for count in (1, 2, 10_000):
        file.append(PodRecord(each, "m") for each in names[len(names_in(path)) : count])
        assert names_in(path) == names[:count]
    file.close()
    assert path.read_bytes().startswith(start)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("keep", "kept"), [(None, "0123"), (1, "23"), (0, "3")])
def test_an_earlier_log_is_moved_aside_and_a_glob_lists_them_in_order(tmp_path, keep, kept):
    for number in "0123":
        file = LogFile(tmp_path / "v1.2.jsonl.gz", keep)
        file.append([PodRecord(number, "m")])
        file.close()
    paths = sorted(tmp_path.glob("v1.2*.jsonl.gz"))
    assert [name for path in paths for name in names_in(path)] == list(kept)


def test_what_cannot_be_recorded_to_is_refused_by_name(tmp_path):
    first = LogFile(tmp_path / "taken")
    for name, cause in {"taken": "another process", "no/folder": "No such", "": "Is a dir"}.items():
        with pytest.raises(LogError, match=f"cannot record to {tmp_path}.*: {cause}"):
            LogFile(tmp_path / name)
    first.close()


def test_a_named_pipe_opens_with_no_reader_and_is_never_rotated(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    file = LogFile(tmp_path / "pipe")
    assert not file.can_rotate
    file.close()


def test_a_salt_that_is_not_unicode_does_not_spoil_the_log(tmp_path):
    file = LogFile(tmp_path / "log")
    file.append([QueryRecord("m", array("I", [1, 2]), cache_salt="\ud800")])
    file.close()
    assert [r for _, r in read_log(file.path)] == [QueryRecord("m", [1, 2], cache_salt="\\ud800")]

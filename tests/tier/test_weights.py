import os
import time

import pytest

from kvfold.tier import weights
from tests.servers import wait_until

SIZE = 64 << 20


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    (folder / "vision").mkdir(parents=True)
    for name in ("config.json", "vision/model.safetensors", "README.md"):
        (folder / name).write_text("{}")
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(SIZE)
    return folder


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are read whole. Files count as settled at once."""
    names, read = [], weights._read
    monkeypatch.setattr(weights, "_read", lambda file: names.append(file.path.name) or read(file))
    monkeypatch.setattr(weights, "SETTLED_NS", 0)
    return names


def after_a_restart(model, notes="notes"):
    weights._remembered.cache_clear()
    return weights.fingerprint(model, model.parent / notes)


def change_a_byte(file, offset):
    """Its size and its time of modification stay as they were."""
    before = file.stat()

    def write():
        with file.open("r+b") as opened:
            os.pwrite(opened.fileno(), b"x", offset)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        return file.stat().st_ctime_ns != before.st_ctime_ns

    wait_until(write)


def test_any_changed_byte_gives_another_fingerprint(model, reads):
    seen = [after_a_restart(model)]
    for name, offset in [
        *(("model.safetensors", at) for at in (1000, SIZE // 2 + 777, SIZE - 1)),
        ("vision/model.safetensors", 1),
        ("config.json", 1),
    ]:
        change_a_byte(model / name, offset)
        seen.append(weights.fingerprint(model, model.parent / "notes"))
    assert len(set(seen)) == len(seen)
    change_a_byte(model / "README.md", 0)
    assert after_a_restart(model) == seen[-1]


def test_only_the_files_of_a_pattern_count(model, reads):
    first = weights.fingerprint(model, model.parent / "notes", "model.*")
    (model / "trainer_state.json").write_text("{}")
    assert weights.fingerprint(model, model.parent / "notes", "model.*") == first
    assert reads == ["model.safetensors"]


def test_a_restart_reads_only_the_files_that_have_changed(model, reads):
    first = after_a_restart(model)
    assert (len(reads), after_a_restart(model), len(reads)) == (3, first, 3)
    change_a_byte(model / "config.json", 0)
    assert after_a_restart(model) != first
    assert reads[3:] == ["config.json"]


def test_a_file_that_was_only_just_written_is_not_remembered(model, reads, monkeypatch):
    monkeypatch.setattr(weights, "SETTLED_NS", 3600 * 10**9)
    assert after_a_restart(model) == weights.fingerprint(model, model.parent / "notes")
    assert len(reads) == 6


def test_notes_that_are_torn_or_cannot_be_written_change_nothing(model, reads):
    first = after_a_restart(model)
    for note in (model.parent / "notes").iterdir():
        note.write_bytes(note.read_bytes()[:20])
    assert after_a_restart(model) == after_a_restart(model) == first
    assert len(reads) == 6
    assert after_a_restart(model, notes="model/README.md/notes") == first


@pytest.mark.parametrize("swap", ["file", "link"])
def test_files_that_changed_after_the_engine_began_to_start_are_refused(model, swap):
    link, older = model.parent / "current", model.parent / "older"
    older.mkdir()
    link.symlink_to(model)
    began = began_now()
    weights.refuse_if_changed(link, began)
    if swap == "file":
        change_a_byte(model / "model.safetensors", 0)
    else:
        link.unlink()
        link.symlink_to(older)
    with pytest.raises(weights.FilesChanged, match="since the engine began to start"):
        weights.refuse_if_changed(link, began)


def began_now():
    """Files have a coarser clock."""
    began = time.time_ns()
    wait_until(lambda: time.time_ns() > began + 50_000_000)
    return began


@pytest.fixture
def releases(tmp_path):
    """Two releases of a model, and a link that leads to the first through another link."""
    for name in ("live", "next"):
        (tmp_path / name / "llama").mkdir(parents=True)
        (tmp_path / name / "llama/model.safetensors").write_text(name)
    (tmp_path / "stable").symlink_to("live")
    (tmp_path / "current").symlink_to("stable/llama")
    return tmp_path


def test_a_folder_above_the_model_that_is_swapped_is_refused(releases):
    began = began_now()
    (releases / "live").rename(releases / "old")
    (releases / "next").rename(releases / "live")
    with pytest.raises(weights.FilesChanged, match="live has changed"):
        weights.refuse_if_changed(releases / "live/llama", began)


def test_a_link_behind_a_link_that_is_swapped_is_refused(releases):
    began = began_now()
    (releases / "stable").unlink()
    (releases / "stable").symlink_to("next")
    with pytest.raises(weights.FilesChanged, match="stable has changed"):
        weights.refuse_if_changed(releases / "current", began)


def test_files_and_modes_may_change_around_the_model(releases):
    began = began_now()
    (releases / "live").chmod(0o750)
    weights.refuse_if_changed(releases / "current", began)
    for name in ("log", "live/log", "next/llama/model.safetensors"):
        (releases / name).write_text("new")
    weights.refuse_if_changed(releases / "current", began)


def test_a_weights_file_that_is_gone_is_refused_though_the_folders_time_is_set_back(model):
    """As by `rsync --archive --delete`. What is left looks as it would after a change of owner."""
    (model / "consolidated.safetensors").write_text("the engine prefers these")
    began, before = began_now(), model.stat()
    (model / "consolidated.safetensors").unlink()
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(weights.FilesChanged, match="model has changed"):
        weights.refuse_if_changed(model, began)

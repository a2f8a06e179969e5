"""tests/inference/test_two_commands.py gives these flags to vLLM."""

import json
import shutil
import socket
import subprocess
import sys

import pytest
from typer import BadParameter
from typer.testing import CliRunner

from kvfold.cli import app
from kvfold.config import ConfigError, addresses

SHELLS = [
    ["sh"],
    ["bash", "-O", "failglob"],
    ["bash", "-O", "nullglob"],
    ["zsh", "-o", "globsubst"],
]
EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}


@pytest.fixture
def folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(addresses, "DEFAULT_TIER", f"ipc://{folder}/tier")
    monkeypatch.setattr(sys.modules["kvfold.cli.pod_flags"], "TIER_WAIT_S", 0)
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    return folder


def printed(*flags):
    done = CliRunner().invoke(app, ["pod-flags", *flags], catch_exceptions=False)
    assert done.exit_code == 0
    return done


def settings_in(words):
    assert words[0] == "--enable-prompt-tokens-details"
    return dict(zip(words[1::2], map(json.loads, words[2::2]), strict=True))


def options_in(words):
    return settings_in(words)["--kv-transfer-config"]["kv_connector_extra_config"]


def test_the_connector_is_added_where_a_tier_runs(folder):
    alone = printed()
    assert settings_in(alone.stdout.split()) == {"--kv-events-config": EVENTS}
    assert f"no tier lets this user in at ipc://{folder}/tier" in alone.stderr
    with socket.create_server(str(folder / "tier"), family=socket.AF_UNIX):
        found, declined = printed(), printed("--no-tier")
    assert options_in(found.stdout.split()) == {"tier": f"ipc://{folder}/tier", "events": "auto"}
    assert f"will use the tier at ipc://{folder}/tier" in found.stderr
    assert (declined.stdout, declined.stderr) == (alone.stdout, "")


@pytest.mark.parametrize("shell", SHELLS, ids=" ".join)
def test_a_shell_leaves_the_words_as_they_are(shell, tmp_path):
    if not shutil.which(shell[0]):
        pytest.skip(f"there is no {shell[0]}")
    address = "ipc:///a b/*/?[x]/{1,2}/$HOME/'\"\\/é"
    (tmp_path / "flags").write_text(printed("--tier", address).stdout)
    command = [*shell, "-c", r"printf '%s\n' $(cat flags)"]
    words = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert settings_in(words)["--kv-events-config"] == EVENTS
    assert options_in(words)["tier"] == address


def test_a_namespace_goes_to_the_connector():
    words = printed("--tier=ipc://tier", "--namespace=team a").stdout.split()
    assert options_in(words) == {"tier": "ipc://tier", "events": "auto", "namespace": "team a"}


def test_fixed_ports_and_a_tier_on_tcp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key").write_text("k" * 32)
    words = printed("--events-port=5557", "--tier=node:5500", "--key-file=key").stdout.split()
    ports = {"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}
    assert settings_in(words)["--kv-events-config"] == EVENTS | ports
    assert options_in(words) == {"tier": "tcp://node:5500", "key_file": str(tmp_path / "key")}


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--tier /run/tier", "write it as ipc://PATH"),
        ("--tier node:5500", "needs --key-file"),
        ("--tier ipc://tier --no-tier", "not both"),
        ("--key-file key", "--key-file needs --tier"),
        ("--events-port 65500", "65435"),
    ],
)
def test_bad_usage_is_refused_and_prints_no_flags(flags, complaint, capsys):
    with pytest.raises((ConfigError, BadParameter)) as refusal:
        app(["pod-flags", *flags.split()], standalone_mode=False)
    assert complaint in str(refusal.value)
    assert capsys.readouterr().out == ""

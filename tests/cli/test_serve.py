import signal
import socket
import sys

import pytest

from tests.servers import gateway_process, run_kvfold
from tests.wire import batch, prompt, stored, tokens


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_it_serves_the_pods_of_a_file_until_told_to_stop(tmp_path, start_publisher, stop):
    pod, config, log = start_publisher(), tmp_path / "kvfold.yaml", tmp_path / "log"
    pod.publish(batch(stored([1], tokens(1))))
    config.write_text(
        f"pods: [{{name: a, model: m, events: '{pod.events}', replay: '{pod.replay}'}}]"
    )
    with gateway_process(log, "--config", config) as (gateway, process):
        gateway.wait_for_seq("a", 0)
        assert gateway.hits(prompt(1)) == {"a": 16}
        process.send_signal(stop)
        assert process.wait(20) == 0
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("serve --pod http://", "not an address"),
        ("serve --config missing.yaml", "cannot read missing.yaml"),
        ("serve --tokenizer ./missing", "no tokenizer.json in ./missing"),
        ("serve --tokenizer missing/tokenizer.json", "no tokenizer.json in missing"),
        ("serve --tokenizer .", "no tokenizer.json in ."),
        ("serve --chat-template missing", "cannot load the chat template 'missing'"),
        ("serve --pod http://a:1,http://b:2", "give each address on its own"),
        ("tier status --listen /run/tier", "write it as ipc://PATH"),
        ("tier --size 16MiB/", "is not a size"),
        ("replay - --port 1", "need --serve"),
        (f"serve --state-dir {sys.executable}", "not a folder"),
        ("serve --port eighty", "--port"),
        ("serve --pods x", "--pods"),
        ("replay missing.jsonl", "missing.jsonl: No such file"),
        ("fold", "fold"),
    ],
)
def test_bad_usage_exits_with_2_and_one_line(arguments, said):
    result = run_kvfold(*arguments.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert said in result.stderr


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_kvfold("serve", "--port", port)
    assert result.returncode == 2
    assert f"cannot listen on 127.0.0.1:{port}" in result.stderr


def test_h_is_help():
    assert (
        run_kvfold("tier", "status", "-h").stdout
        == run_kvfold("tier", "status", "--help").stdout
        != ""
    )

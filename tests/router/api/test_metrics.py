"""The metrics of the process, and the one for an autoscaler."""

from importlib.metadata import version

from tests.proxying import never_answer, send_and_stay
from tests.servers import wait_until
from tests.wire import prompt


def test_the_release_and_the_process_are_there(gateway):
    assert gateway.metric("build_info", version=version("kvfold")) == 1
    names = {line.split()[0] for line in gateway.get("/metrics").text.splitlines()}
    assert {
        "process_cpu_seconds_total",
        "process_resident_memory_bytes",
        "process_open_fds",
    } < names


def test_the_backlog_comes_and_goes_with_a_long_prompt(gateway, stack, a, b):
    a.reply = b.reply = never_answer
    assert gateway.metric("backlog_seconds", model="m") == 0
    with send_and_stay(stack, gateway, {"prompt": prompt(25_000), "stream": True}):
        wait_until(lambda: gateway.metric("backlog_seconds", model="m") > 0)
    wait_until(lambda: gateway.metric("backlog_seconds", model="m") == 0)

"""Runs the commands of docs/tutorial.md, and compares what they print with the page.

On the page, a line `...` stands for any lines. Each port stands for one real port, the same
throughout, and the measurements in the demo's table for any others.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.servers import KVFOLD, wait_until

ROOT = Path(__file__).parent.parent
ADDRESS = r"127\.0\.0\.1:\d+"
MEASUREMENT = r" +[\d.]+(?:%| ms)"


def steps(page):
    """Each command of its console blocks, with the output that follows it."""
    for block in re.findall(r"^```console\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        yield from re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)


class Terminal:
    """A reader's shell, with an empty home folder."""

    def __init__(self, home):
        environment = {
            **os.environ,
            "HOME": str(home),
            "TMPDIR": str(home),
            "PYTHONUNBUFFERED": "1",
        }
        del environment["XDG_STATE_HOME"]
        self.options = {"cwd": ROOT, "env": environment, "stderr": subprocess.STDOUT, "text": True}
        self.setup = ["set -o pipefail", f'kvfold() {{ exec {shlex.join(KVFOLD)} "$@"; }}']
        self.addresses = {}  # the real one for each on the page

    def command(self, line):
        script = "\n".join([*self.setup, line])
        return ["bash", "-c", re.sub(ADDRESS, lambda found: self.addresses[found[0]], script)]

    def run(self, line):
        return subprocess.check_output(self.command(line), timeout=60, **self.options)

    def matches(self, shown, printed):
        """Whether the page shows what was printed. If so, its addresses are remembered."""
        pattern = ""
        for part in re.split(rf"(^\.\.\.\n|{ADDRESS}|{MEASUREMENT})", shown, flags=re.MULTILINE):
            if part == "...\n":
                pattern += r"(?:.*\n)*"
            elif re.fullmatch(ADDRESS, part):
                pattern += f"({ADDRESS})"
            else:
                pattern += MEASUREMENT if re.fullmatch(MEASUREMENT, part) else re.escape(part)
        if not (found := re.fullmatch(pattern, printed and printed.removesuffix("\n") + "\n")):
            return False
        pairs = {
            *self.addresses.items(),
            *zip(re.findall(ADDRESS, shown), found.groups(), strict=True),
        }
        if not len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values())):
            return False
        self.addresses = dict(pairs)
        return True


@pytest.mark.skipif(not shutil.which("curl"), reason="the tutorial uses curl")
def test_the_tutorial_prints_what_it_shows(tmp_path, stack):
    (start, greeting), *rest = steps((ROOT / "docs/tutorial.md").read_text(encoding="utf-8"))
    terminal, log = Terminal(tmp_path), tmp_path / "demo.log"
    output = stack.enter_context(log.open("w"))
    demo = subprocess.Popen(terminal.command(start), stdout=output, **terminal.options)
    stack.enter_context(demo)
    stack.callback(demo.kill)
    wait_until(lambda: "Ctrl-C" in log.read_text() or demo.poll() is not None, 90)
    assert terminal.matches(greeting, log.read_text()), log.read_text()

    assert rest
    for line, shown in rest:
        if "/kv/v1/score" in line:  # a reader types more slowly than events travel
            wait_until(lambda line=line: 'by_medium":{"GPU' in terminal.run(line))
        printed = terminal.run(line)
        assert terminal.matches(shown, printed), f"$ {line}\n{printed}\nThe page shows:\n{shown}"
        if re.match(r"\w+=", line):
            terminal.setup.append(line)

    demo.send_signal(signal.SIGINT)
    assert demo.wait(timeout=20) == 0


@pytest.mark.parametrize(
    "printed",
    [
        "127.0.0.1:7 127.0.0.1:7 127.0.0.1:8 hit 48",
        "127.0.0.1:7 127.0.0.1:9 127.0.0.1:8 hit 64",
        "127.0.0.1:7 127.0.0.1:7 127.0.0.1:7 hit 64",
        "127.0.0.1:7 127.0.0.1:7 127.0.0.1:8 hit 64\nand more",
        "",
    ],
)
def test_another_hit_or_another_pod_is_no_match(tmp_path, printed):
    terminal, shown = Terminal(tmp_path), "127.0.0.1:1 127.0.0.1:1 127.0.0.1:2 hit 64\n"
    assert not terminal.matches(shown, printed)
    assert terminal.matches(shown, "127.0.0.1:7 127.0.0.1:7 127.0.0.1:8 hit 64")

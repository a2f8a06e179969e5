"""The manual's script for rolling pods, and traffic to run it under."""

import contextlib
import itertools
import os
import re
import shlex
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.servers import KVFOLD, wait_until

PAGE = Path(__file__).parents[1] / "docs/roll-a-pod.md"


def roll(gateway, names, restart, folder):
    """Run the script. Its `restart-pod` calls `restart` with the pod's name."""
    (script,) = re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)
    programs = {
        "roll.sh": script,
        "kvfold": f'#!/bin/sh\nexec {shlex.join(KVFOLD)} "$@"',
        "restart-pod": '#!/bin/sh\necho "restart $1"\nread -r _',
    }
    for name, text in programs.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o700)
    environment = os.environ | {"URL": gateway.url, "PATH": f"{folder}:{os.environ['PATH']}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([folder / "roll.sh", *names], env=environment, **pipes) as process:
        for line in process.stdout:
            print(line, end="")
            if line.startswith("restart "):
                restart(line.split()[1])
                print(file=process.stdin, flush=True)
    assert process.returncode == 0


@contextlib.contextmanager
def traffic(gateway, tokens, clients=6):
    """Chats, of which every other is streamed. Gives the counts by pod, and raises if one fails."""
    served, stop = Counter(), threading.Event()

    def chat(number):
        for turn in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            messages = [{"role": "user", "content": f"{number} and {turn} " * 20}]
            body = {"messages": messages, "max_tokens": tokens, "stream": bool(number % 2)}
            reply = gateway.post("/v1/chat/completions", json=body)
            assert (reply.status_code, '"error"' in reply.text) == (200, False), reply.text
            assert reply.text.endswith("data: [DONE]\n\n" if body["stream"] else "}")
            served[reply.headers["x-kvfold-pod"]] += 1

    with ThreadPoolExecutor(clients) as pool:
        chats = [pool.submit(chat, number) for number in range(clients)]
        try:
            wait_until(lambda: served, 60)
            yield served
        finally:
            stop.set()
            for each in chats:
                each.result()

"""Runs the given Schemathesis against a gateway, on a network that has only loopback.

It posts pods at addresses that it makes up, which must lead nowhere.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from anyio.from_thread import start_blocking_portal

from kvfold.replay.pod import SimulatedPod
from kvfold.replay.pod.vocabulary import write_tokenizer
from tests.ports import free_ports
from tests.servers import gateway_process, keep_to_loopback

keep_to_loopback()
with TemporaryDirectory() as folder, start_blocking_portal() as portal:
    log, (port,) = Path(folder, "stderr"), free_ports(1)
    os.environ["XDG_STATE_HOME"] = folder  # for the admin key
    pod = SimulatedPod(write_tokenizer(Path(folder)), port=port)
    with (
        portal.wrap_async_context_manager(pod),
        gateway_process(log, f"--pod=127.0.0.1:{port}") as (gateway, _),
    ):
        command = [sys.argv[1], "run", f"{gateway.url}/openapi.json", "--checks=not_a_server_error"]
        command += ["--header", f"Authorization: Bearer {gateway.admin_key}"]
        failed = subprocess.run([*command, "--seed=1", *sys.argv[2:]], cwd=folder).returncode
    sys.exit(log.read_text()[-5000:] if "Traceback" in log.read_text() else failed)

import socket
import subprocess
import sys
from pathlib import Path

from tests.ports import BLOCK, free_ports

ROOT = Path(__file__).parent.parent


def test_the_kernel_gives_these_ports_to_nobody_else():
    lowest = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    assert max(free_ports(20)) < lowest


def test_another_process_gets_other_ports_though_ours_are_unbound():
    ours = {port for _ in range(BLOCK) for port in free_ports(1)}
    script = "from tests.ports import free_ports; print(*free_ports(500))"
    theirs = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, timeout=60).split()
    assert (len(theirs), ours & set(map(int, theirs))) == (500, set())


def test_a_port_in_use_is_passed_over():
    (port,) = free_ports(1)
    with socket.create_server(("127.0.0.1", port)):
        assert port not in [free_ports(1)[0] for _ in range(BLOCK)]

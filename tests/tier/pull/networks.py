"""Two nodes: on loopback, or in network namespaces that reach each other and nothing else."""

import contextlib
import subprocess

from tests.ports import free_ports

HOLD = ["sh", "-c", "echo && exec cat"]  # keeps a namespace until its input is closed


class Loopback:
    hosts, peers = ("127.0.0.2", "127.0.0.3"), "127.0.0.2/31"

    def __init__(self):
        (self.port,) = free_ports(1)

    def inside(self, node):
        return []

    def limit(self, puller, bytes_per_s):
        puller.set(bytes_per_s=bytes_per_s or float("inf"))


class Namespaces:
    hosts, peers, port = ("192.0.2.1", "192.0.2.2"), "192.0.2.0/30", 5603

    def __init__(self, stack):
        self._holders = []
        self._hold(stack, ["unshare", "--map-root-user", "--net"])
        self._hold(stack, [*self.inside(0), "unshare", "--net"])
        self.run(0, f"ip link add name link type veth peer name far netns {self._holders[1]}")
        self.run(1, "ip link set dev far name link")
        for node, host in enumerate(self.hosts):
            self.run(node, f"ip address add {host}/30 dev link")
            self.run(node, "ip link set dev link up")
            self.run(node, "ip link set dev lo up")

    def inside(self, node):
        """The start of a command that runs on that node."""
        return ["nsenter", f"-t{self._holders[node]}", "--user", "--net", "--preserve-credentials"]

    def run(self, node, command):
        subprocess.run([*self.inside(node), *command.split()], check=True)

    def limit(self, puller, bytes_per_s):
        """Slow what the other node sends, or with None, end that."""
        rule = f"tbf rate {8 * bytes_per_s:.0f} burst 32kb limit 1mb" if bytes_per_s else "pfifo"
        self.run(1 - puller.node, f"tc qdisc replace dev link root {rule}")

    def _hold(self, stack, command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen([*command, *HOLD], **pipes))
        assert holder.stdout.readline(), "this user cannot make a network namespace"
        self._holders.append(holder.pid)


@contextlib.contextmanager
def namespaces():
    with contextlib.ExitStack() as stack:
        yield Namespaces(stack)

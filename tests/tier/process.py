"""A rank in its own process, which stalls in the middle of a copy until told to go on."""

import subprocess
import sys

from tests.tier.rig import Rank, namespace, text


class Stalling:
    def __init__(self, pages):
        self.pages, self.attach, self.detach = pages, pages.attach, pages.detach

    def copy(self, moves, pool, *, to_pool):
        half = len(moves) // 2
        self.pages.copy(moves[:half], pool, to_pool=to_pool)
        print("copying", flush=True)
        input()
        self.pages.copy(moves[half:], pool, to_pool=to_pool)


class RankProcess:
    def __init__(self, address, rank, mla=False):
        command = [sys.executable, "-m", __name__, address, str(rank), str(int(mla))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, bufsize=1, **pipes)
        assert self.process.stdout.readline() == "ready\n"

    def _say(self, line):
        self.process.stdin.write(f"{line}\n")
        return self.process.stdout.readline().strip()

    def begin(self, operation, seed):
        assert self._say(f"{operation} {seed}") == "copying"

    def finish(self):
        return {"True": True, "False": False}[self._say("go on")]

    def kill(self):
        self.process.kill()
        self.process.communicate()


if __name__ == "__main__":
    address, number, mla = sys.argv[1], int(sys.argv[2]), bool(int(sys.argv[3]))
    rank = Rank(address, namespace(mla=mla), number, pages=Stalling, timeout_s=15)
    print("ready", flush=True)
    for line in sys.stdin:
        operation, seed = line.split()
        print(getattr(rank, operation)(text(int(seed))), flush=True)

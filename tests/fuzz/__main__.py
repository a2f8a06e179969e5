"""Fuzzes each target in a process of its own. `make fuzz` runs this on the sanitizer build."""

import argparse
import logging
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["kvfold"]) if "--here" in sys.argv else nullcontext():
    from tests.fuzz.targets import TARGETS, inputs

FOLDER = Path("fuzzing")  # what it has reached stays here, for the next run
LIMITS = ["-max_len=16384", "-timeout=20", "-rss_limit_mb=3000", "-malloc_limit_mb=1024"]


def fuzz(name, minutes):
    logging.disable()
    corpus = FOLDER / name
    corpus.mkdir(exist_ok=True)
    for number, data in enumerate(inputs(name)):
        (corpus / f"seed-{number}").write_bytes(data)
    flags = [f"-max_total_time={int(60 * minutes)}", f"-artifact_prefix={FOLDER}/{name}-"]
    atheris.Setup([name, *LIMITS, *flags, str(corpus)], TARGETS[name][0])
    atheris.Fuzz()


def passes(name, minutes):
    log = FOLDER.resolve() / f"{name}.log"
    with log.open("w") as file:
        command = [sys.executable, "-m", __package__, name, f"--minutes={minutes}", "--here"]
        failed = subprocess.run(command, stdout=file, stderr=file).returncode
    done = re.search(r"#(\d+)\s+DONE +cov: (\d+)", log.read_text(errors="replace"))
    said = f"FAILED; see {log}" if failed or not done else f"{done[1]} inputs, {done[2]} edges"
    print(f"{name}: {said}", flush=True)
    return done and not failed


parser = argparse.ArgumentParser("tests.fuzz", description=__doc__)
parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
parser.add_argument("--minutes", type=float, default=10, help="for each")
parser.add_argument("--jobs", type=int, default=os.cpu_count())
parser.add_argument("--here", action="store_true", help="one target, in this process")
options = parser.parse_args()
if unknown := set(options.targets) - set(TARGETS):
    parser.error(f"{min(unknown)} is none of {', '.join(TARGETS)}")
FOLDER.mkdir(exist_ok=True)
if options.here:
    fuzz(options.targets[0], options.minutes)
with ThreadPoolExecutor(options.jobs) as pool:
    passed = list(pool.map(lambda name: passes(name, options.minutes), options.targets or TARGETS))
sys.exit(not all(passed))

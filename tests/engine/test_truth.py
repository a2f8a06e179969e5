"""The index against vLLM's own scheduler, on logs that truth/ generates from a seed."""

import os
import subprocess
from pathlib import Path

import pytest

from kvfold.decoder.log import read_log
from kvfold.decoder.records import QueryRecord
from kvfold.replay.log.player import Player
from tests.engine.truth.layouts import LAYOUTS

SCRIPT = Path(__file__).parent / "truth" / "main.py"
SEED = "1"
GENERATE_TIMEOUT_S = 900
# Layouts whose events leave the hit open: the least share of exact answers, and the most over.
ESTIMATES = {
    "mamba-only": (0.75, 0),
    "window-only-periodic": (0.6, 0.02),
    "offload-reset": (0.97, 0.03),
    **{name: (0.98, 0) for name in LAYOUTS if name.startswith("offload-window-finer")},
    **{name: (0.98, 0) for name in LAYOUTS if name.startswith("offload-partial-known")},
    **{name: (0.7, 0) for name in LAYOUTS if name.startswith("offload-partial-unknown")},
    **{name: (0.9, 0) for name in LAYOUTS if name.startswith("partial-unknown")},
    "partial-junctions": (0.9, 0),
}

pytestmark = pytest.mark.timeout(func_only=True)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder, engine = tmp_path_factory.mktemp("truth"), Path(os.environ["KVFOLD_TEST_ENGINE"])
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": str(engine / "cache"),
        "VLLM_LOGGING_LEVEL": "ERROR",
        "PYTHONHASHSEED": SEED,
    }
    command = [engine / "venv/bin/python", SCRIPT, folder, "--seed", SEED]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=GENERATE_TIMEOUT_S)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_predictions_equal_the_schedulers_hits(logs, layout):
    records = list(read_log(logs / f"{layout}.jsonl.gz"))
    queries = [record for _, record in records if isinstance(record, QueryRecord)]
    hits = [observed for query in queries for observed in query.observed.values()]
    assert sum(hit.gpu_tokens > 0 for hit in hits) > len(hits) / 5
    if layout.startswith("offload-"):
        assert sum(hit.hit_tokens > hit.gpu_tokens for hit in hits) > len(hits) / 50

    player = Player()
    list(player.play(records))
    tally = player.tally
    least_exact, most_over = ESTIMATES.get(layout, (1, 0))
    assert tally.answers == len(hits) > 600
    assert tally.exact >= least_exact * tally.answers, tally.examples
    assert tally.over <= most_over * tally.answers, tally.examples

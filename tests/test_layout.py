"""Each folder imports only those below it."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "config": set(),
    "cext": set(),
    "decoder": set(),
    "indexer": {"config", "cext", "decoder"},
    "router": {"config", "cext", "decoder", "indexer"},
    "tier": {"config", "cext", "decoder"},
    "replay": {"config", "cext", "decoder", "indexer", "router", "tier"},
    "cli": {"config", "cext", "decoder", "indexer", "router", "tier", "replay"},
}


def folders_imported(file):
    text = file.read_text()
    found = set(re.findall(r"^\s*(?:from|c?import) kvfold\.(\w+)", text, re.MULTILINE))
    for node in ast.walk(ast.parse(text)) if file.suffix in (".py", ".pyi") else ():
        if isinstance(node, ast.ImportFrom) and node.level == len(file.relative_to(ROOT).parts):
            names = [node.module] if node.module else [alias.name for alias in node.names]
            found |= {name.partition(".")[0] for name in names}
    return found


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(folder):
    files = [f for f in (ROOT / folder).rglob("*") if f.suffix in (".py", ".pyi", ".pyx", ".pxd")]
    assert files
    for file in files:
        assert folders_imported(file) <= MAY_IMPORT[folder] | {folder}, file.name


def test_the_rule_covers_every_folder_and_sees_their_imports():
    assert {marker.parent.name for marker in ROOT.glob("*/py.typed")} == set(MAY_IMPORT)
    assert folders_imported(ROOT / "indexer/index.py") == {"cext", "config", "decoder"}

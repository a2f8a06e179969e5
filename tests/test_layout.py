"""Each package imports only those below it, and no module imports itself through others."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
# A package may import itself and those that its line names.
# "indexer" stands for the public names alone, in indexer/__init__.py.
MAY_IMPORT = {
    "config": "",
    "cext.base": "",
    "cext.wire": "cext.base",
    "cext.index": "cext.base cext.wire",
    "cext.net": "",
    "cext.cost": "cext.base",
    "cext.text": "cext.base",
    "cext": "cext.base",
    "decoder": "cext.wire",
    "indexer.core": "config decoder cext.wire cext.index",
    "indexer.events": "config decoder cext.wire indexer.core",
    "indexer.storage": "config decoder indexer.core indexer.events",
    "indexer.service": "config decoder indexer.core indexer.events indexer.storage",
    "indexer": "cext.index indexer.core",
    "router": "",
    "router.net": "config cext.net cext.wire",
    "router.net.uvicorn_adapter": "config cext.net router.net",
    "router.engines": "decoder config cext.net router.net",
    "router.scheduling": "decoder config cext.cost indexer",
    "router.rendering": "config cext.wire cext.text indexer router.net router.engines",
    "router.telemetry": "config cext cext.index indexer router.engines router.scheduling",
    "router.fleet": "config indexer.service router.net router.engines router.scheduling",
    "router.discovery": "config indexer.events router.fleet",
    "router.auth": "config router.net router.engines router.fleet",
    "router.tenants": "config router.net router.engines",
    "router.routing": (
        "config cext.cost indexer indexer.core indexer.service router.net router.engines "
        "router.scheduling router.telemetry router.fleet"
    ),
    "router.proxy": (
        "config decoder cext.net indexer router.net router.engines router.rendering "
        "router.telemetry router.fleet router.auth router.tenants router.routing "
        "router.net.uvicorn_adapter"
    ),
    "router.workers": (
        "indexer router.net router.engines router.scheduling router.rendering router.telemetry "
        "router.fleet router.tenants router.routing"
    ),
    "router.api": (
        "config indexer indexer.events indexer.storage indexer.service router.net router.engines "
        "router.rendering router.telemetry router.fleet router.discovery router.auth "
        "router.tenants router.routing router.proxy router.workers router.net.uvicorn_adapter"
    ),
    "router.api.envoy": (
        "config router.net router.engines router.fleet router.auth router.routing router.proxy "
        "router.api"
    ),
    "router.app": (
        "config decoder indexer.core indexer.events indexer.storage indexer.service router.net "
        "router.rendering router.telemetry router.fleet router.discovery router.auth "
        "router.tenants router.routing router.proxy router.workers router.api router.api.envoy "
        "router.net.uvicorn_adapter"
    ),
    "doctor": (
        "config decoder indexer indexer.core indexer.events router.net router.engines "
        "router.rendering"
    ),
    "tier": "config decoder cext",
    "tier.disk": "tier",
    "tier.pull": "config tier",
    "tier.vllm": "config decoder cext tier",
    "replay": "",
    "replay.log": (
        "config decoder cext.index indexer indexer.core indexer.events indexer.service router.net "
        "router.scheduling router.telemetry router.routing router.api router.app"
    ),
    "replay.report": "decoder indexer router.telemetry replay.log",
    "replay.simulator": (
        "config decoder cext.index indexer indexer.service router.engines router.scheduling "
        "router.fleet router.routing replay.log"
    ),
    "replay.pod": "decoder router.rendering tier",
    "replay.demo": "config decoder router.app replay.report replay.pod",
}
MAY_IMPORT["cli"] = " ".join(MAY_IMPORT)
SUFFIXES = (".py", ".pyi", ".pyx", ".pxd", ".pxi")
FOLDERS = [marker.parent for marker in ROOT.glob("*/py.typed")]
FILES = [file for folder in FOLDERS for file in folder.rglob("*") if file.suffix in SUFFIXES]


def dotted(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


MODULES = {dotted(file).removesuffix(".__init__"): dotted(file.parent) for file in FILES}


def modules_imported(file):
    """Wherever the import stands: at the top, in a function or under TYPE_CHECKING."""
    text = file.read_text()
    found = set(re.findall(r"^\s*(?:from|c?import) kvfold\.([\w.]+)", text, re.MULTILINE))
    for included in re.findall(r'^include "(.+)"', text, re.MULTILINE):
        found.add(dotted((file.parent / included).resolve()))
    for node in ast.walk(ast.parse(text)) if file.suffix in (".py", ".pyi") else ():
        if isinstance(node, ast.ImportFrom) and node.level:
            start = file.relative_to(ROOT).parts[: -node.level]
            base = ".".join([*start, *filter(None, [node.module])])
            below = (f"{base}.{alias.name}".lstrip(".") for alias in node.names)
            found |= {name if name in MODULES else base for name in below}
    return found


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    files = [file for file in FILES if dotted(file.parent) == package]
    assert files
    for file in files:
        packages = {MODULES[name] for name in modules_imported(file)}
        assert packages - {package, *MAY_IMPORT[package].split()} == set(), file.name


def test_the_table_is_in_order_from_low_to_high():
    for place, (package, below) in enumerate(MAY_IMPORT.items()):
        assert set(below.split()) <= set(list(MAY_IMPORT)[:place]), package


def test_no_module_is_part_of_a_cycle():
    graph = {}
    for file in FILES:
        name = dotted(file).removesuffix(".__init__")
        graph.setdefault(name, set()).update(modules_imported(file) - {name})
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_table_covers_every_package_and_the_check_sees_their_imports():
    assert set(MODULES.values()) == set(MAY_IMPORT)
    assert {"cext.index.native", "config", "indexer.core.cache"} <= modules_imported(
        ROOT / "indexer/core/index.py"
    )
    assert {"cext.base.table", "cext.wire.batch"} <= modules_imported(
        ROOT / "cext/index/native.pyx"
    )
    assert "router.app.reload" in modules_imported(ROOT / "cli/serve.py")  # under TYPE_CHECKING


def test_router_keeps_its_modules_in_sub_packages():
    assert [file.name for file in (ROOT / "router").glob("*.py")] == ["__init__.py"]

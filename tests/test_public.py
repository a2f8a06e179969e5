"""What was released stays, and the manual says what the code does."""

import re
from pathlib import Path

import pytest

from kvfold.config import Settings, TenantConfig
from tests import public
from tests.samples import DATA

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md"))}
RELEASED = set((DATA / "public.txt").read_text().splitlines())
each_page = pytest.mark.parametrize("page", sorted(PAGES))


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def words(page):
    return set(re.findall(r"[\w-]+", text(page)))


def code(page):
    """Its indented lines and `$` commands, with their continuations, and its spans in backticks."""
    joined = re.sub(r"\\\n|\n {10,}", " ", text(page))
    lines = re.findall(r"^(?: {4,}|\$ )(.*)", joined, re.MULTILINE)
    return lines + re.findall(r"`([^`\n]+)`", joined)


def test_nothing_that_was_released_is_gone():
    assert RELEASED - set(public.lines()) == set()


def test_whatever_is_new_has_been_added_to_the_list():
    assert set(public.lines()) - RELEASED == set()


def test_the_manual_has_every_python_name():
    names = {name for _, name, _ in public.names()} | set(" ".join(public.MEMBERS.values()).split())
    assert {name for name in names if not name.startswith("__")} - words("api.md") == set()


def test_the_manual_has_every_flag():
    flags = {flag for _, command in public.commands() for flag in public.flags(command)}
    assert flags - set().union(*map(words, PAGES)) == set()


def test_the_manual_has_every_route():
    said = " ".join(code("api.md") + code("deployment.md"))
    said = set(re.findall(r"/[\w/{}]*", re.sub(r"{\w+}", "{}", said)))
    for _, path, _ in public.routes():
        assert re.sub(r"{\w+}", "{}", path.removeprefix("/kv/compat")) in said


def test_the_manual_has_every_setting_and_no_other():
    cells = re.findall(r"^\| (`.*?) \|", text("configuration.md"), re.MULTILINE)
    said = set(re.findall(r"`(\w+)`", " ".join(cells)))
    assert said == {key for model in public.SETTINGS[:3] for key in model.model_fields}


def test_the_manual_has_every_key_of_a_tenant():
    table = text("tenants.md").partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == list(TenantConfig.model_fields)


def test_the_manual_has_the_defaults_of_the_settings():
    table = text("configuration.md").partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", table, re.MULTILINE)
    said = {key: cell for keys, cell in rows for key in re.findall(r"`(\w+)`", keys)}
    for key, value in Settings().model_dump().items():
        if isinstance(value, int) and key.endswith("_bytes"):
            assert {f"{value >> 20} MiB", f"{value >> 30} GiB"} & set(said[key].split(", ")), key
        elif isinstance(value, str | int | float):
            spelled = str(value).lower().removesuffix(".0")
            assert spelled in re.findall(r"[\w.]+", said[key].replace(",", "")), key


@each_page
def test_its_commands_exist(page):
    commands = dict(public.commands())
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in code(page):
        for target in re.findall(r"(?:^| )make ([\w-]+)", line.partition(" # ")[0]):
            assert target in targets
        for name, rest in re.findall(
            r"(?:^|\| |\$\()(kvfold (?:tier status|[a-z][a-z-]*))([^|#]*)", line
        ):
            known = {"--help", *public.flags(commands[name])}
            assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", rest)) <= known, line


@each_page
def test_its_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text(page)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(target.name), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", text("README.md"), re.MULTILINE)
    assert {*listed, "README.md", "CHANGELOG.md"} == set(PAGES)


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_the_source_files_that_it_names_exist(page):
    named = re.findall(r"`((?:\w+/)+\w+\.(?:py|pyx|pxi|proto))`", text(page))
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []

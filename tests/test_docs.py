"""The manual's links lead somewhere, and the options that it names exist."""

import re
from pathlib import Path

import pytest
import typer

from bitlathe.app.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "resources/help.md"])
OPTION = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
COMMAND_LINE = re.compile(r"(?:^ {4,}|`)(?:bitlathe|python3 packaging/start\.py) (\w+)([^`#\n]*)", re.M)
OTHER_PROGRAMS = {
    "vllm": "--tensor-parallel-size --dtype --enable-expert-parallel --max-model-len --max-num-seqs --runner "
    "--language-model-only --quantization --api-key",
    "sglang": "--tp-size --ep-size --pp-size --context-length --kv-cache-dtype --mem-fraction-static "
    "--disable-shared-experts-fusion",
    "torchrun": "--nnodes --node-rank --nproc-per-node --master-addr --master-port",
    "llama-server": "--offline --cache-ram --mmproj --image-max-tokens",
    "lms": "--copy",
    "hf": "--private",
    "docker": "--shm-size",
    "pip": "--upgrade",
    "mypy": "--strict",
}
SCRIPTS = ("tests/benchmarks/**/*.py", "tests/families/*.py", "tests/gpu/conftest.py")
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    """The headings of a page, spelt as GitHub spells their anchors."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """Each link's file and anchor."""
    without_code = re.sub(r"`[^`\n]*`", "code", prose(page))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", without_code):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        (target.name, anchor)
        for target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def options_of(command):
    return {"--help"} | {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}


@pytest.fixture(scope="module")
def program():
    return typer.main.get_command(app)


@pytest.fixture(scope="module")
def known_options(program):
    known = options_of(program).union(*map(options_of, program.commands.values()))
    for pattern in SCRIPTS:
        for script in ROOT.glob(pattern):
            known.update(re.findall(r'"(--[a-z-]+)[="]', script.read_text("utf-8")))
    return known | set(" ".join(OTHER_PROGRAMS.values()).split())


@every_page
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# `best`, it's said\n\n[a](#best-its-said) [`b`](a.md#worst) [c](b.md)\n")
    assert broken_links(page) == [("a.md", "worst"), ("b.md", "")]


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in relative_links(ROOT / "README.md")}
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md")} - linked == set()


@every_page
def test_named_options_exist(page, known_options):
    assert set(OPTION.findall(page.read_text("utf-8"))) - known_options == set()


@every_page
def test_a_command_takes_the_options_that_are_shown_with_it(page, program):
    for name, rest in COMMAND_LINE.findall(page.read_text("utf-8")):
        if name in program.commands:
            assert set(OPTION.findall(rest)) <= options_of(program.commands[name]), f"{name}{rest}"

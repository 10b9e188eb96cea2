"""A format, an engine or a setting is one place in the code."""

import ast
import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from real_models import real_config

from bitlathe.core.engines.registry import ENGINES
from bitlathe.core.formats.registry import CONTAINERS, FORMATS
from bitlathe.core.methods.catalog import METHODS

ROOT = Path(__file__).parents[1]
SOURCE = [path for folder in ("app", "core", "kernels") for path in (ROOT / folder).rglob("*.py")]
FORMAT = """
from bitlathe.core.formats.format import Format
from bitlathe.core.formats.gptq import GPTQ
from bitlathe.core.formats.numbers import Numbers

FORMATS = (Format("octet", "Octets", GPTQ.container, Numbers(8, 128), methods=("rtn",)),)
"""
ENGINE = """
from bitlathe.core.engines.engine import Engine
from bitlathe.core.engines.rules import KEPT, Kernel, Layers, Support


class Teapot(Engine):
    def serve_words(self, folder, architecture, target, flags):
        return ["teapot", folder]


LINEARS = Layers((Kernel("Spout", groups=(32,)),))
ENGINES = (Teapot("teapot", "Teapot 1", range(1000), {"octet": Support(LINEARS, kept_linears=KEPT)}, {"llama"}),)
"""
USE = """
import json, sys
from importlib import import_module
from pathlib import Path

for package in ("core", "core.formats", "core.engines"):
    import_module(f"bitlathe.{package}").__path__.insert(0, str(Path(*package.split(".")).absolute()))

from PySide6.QtWidgets import QApplication, QComboBox, QSpinBox
from typer.testing import CliRunner

from bitlathe.app.cli.main import app
from bitlathe.app.window.pages.review import ReviewPage
from bitlathe.app.window.pages.target import TargetPage
from bitlathe.app.window.state.session import Folders, Session
from bitlathe.app.jobs.messages import Inspected
from bitlathe.core.project.file import load_project
from bitlathe.core.report.settings import quantize_command
from bitlathe.core.settings import FIXED

def command(*words):
    return CliRunner().invoke(app, words).output

qt = QApplication([])
session = Session(qt, Folders(Path("data"), Path("exports")))
target, review = TargetPage(session), ReviewPage(session)
session.update(model=Inspected(document=json.loads(Path("llama.json").read_text())))
session.change(model="llama.json")
target.refresh()
boxes = {box.accessibleName(): box for box in target.findChildren(QComboBox)}
boxes["Format"].setCurrentIndex(boxes["Format"].findText("Octets"))
target.refresh()
next(box for box in review.findChildren(QSpinBox) if box.accessibleName() == "Cups").setValue(7)
session.save_project(Path("tea.bitlathe"))
print(json.dumps({
    "llama": json.loads(command("check", "llama.json", "--format", "octet", "--json")),
    "mixtral": json.loads(command("check", "mixtral.json", "--format", "octet", "--json")),
    "help": " ".join(command("quantize", "--help").split()),
    "engines": [boxes["Engine"].itemText(index) for index in range(boxes["Engine"].count())],
    "serve": session.draft.plan.serve_command(Path("/out")),
    "command": quantize_command(load_project(Path("tea.bitlathe")).job),
    "fixed": list(FIXED),
}))
"""


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """What bitlathe does with two more files and one more line."""
    folder = tmp_path_factory.mktemp("grown")
    settings = (ROOT / "core/settings.py").read_text(encoding="utf-8")
    line = '    cups: Annotated[int, Setting("Cups", "machine", "fixed", "How many to pour.")] = 2\n'
    files = {
        "core/formats/octet/__init__.py": FORMAT,
        "core/engines/teapot.py": ENGINE,
        "core/settings.py": settings.replace("    workers: ", f"{line}    workers: "),
        "llama.json": json.dumps(real_config("Llama-3.1-8B")),
        "mixtral.json": json.dumps(real_config("Mixtral-8x7B")),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    done = subprocess.run([sys.executable, "-P", "-c", USE], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_made_up_format_and_engine_are_planned(grown):
    plan = grown["llama"]
    assert (plan["loads"], plan["engine"], plan["group_size"]) == (True, "teapot", 32)
    assert {kernel for layer in plan["layers"] for kernel in layer["kernels"].values()} == {"Spout"}


def test_they_appear_in_the_command_line_and_the_window(grown):
    assert "octet" in grown["help"] and "teapot" in grown["help"]
    assert grown["engines"][0] == "Auto: Teapot 1" and "Teapot 1" in grown["engines"]
    assert grown["serve"].startswith("teapot ")


def test_an_engine_serves_only_the_families_that_it_lists(grown):
    assert not grown["mixtral"]["loads"]
    assert "engine-family" in {finding["code"] for finding in grown["mixtral"]["findings"]}


def test_a_new_setting_is_one_declaration(grown):
    assert "--cups N How many to pour." in grown["help"]
    assert "--cups 7" in grown["command"] and "cups" in grown["fixed"]


def names_tested(path):
    """The strings that a file compares something with."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        prefix_test = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "endswith")
        if isinstance(node, ast.Compare | ast.MatchValue) or prefix_test:
            yield from (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))


def test_no_other_code_tests_the_name_of_a_format_an_engine_or_a_method():
    names = {*FORMATS, *CONTAINERS, *ENGINES, *METHODS}
    others = [path for path in SOURCE if not {"formats", "engines"} & set(path.relative_to(ROOT).parts)]
    assert {path.name: found for path in others if (found := names.intersection(names_tested(path)))} == {}


def test_the_default_engine_is_named_in_one_file():
    assert [path.name for path in SOURCE if "vllm-0.35" in path.read_text(encoding="utf-8")] == ["vllm.py"]


def origin_uses(path):
    """The lines that read a model's derivation, other than to hand it to `describe`, or that import its code."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "describe"]
    handed_on = [argument for call in calls for argument in call.args]
    for node in nodes:
        match node:
            case ast.Attribute(attr="derivation") if node not in handed_on:
                yield node.lineno
            case ast.ImportFrom(module=str(module)) if "families.derived" in module:
                yield node.lineno
            case ast.Name(id="derivation_of" | "ReplayNetwork"):
                yield node.lineno


def test_only_describing_and_the_choice_of_network_know_whether_a_family_was_derived():
    deriving = ROOT / "core/families/derived"
    knowing = {path for path in SOURCE if deriving not in path.parents and any(origin_uses(path))}
    assert {path.relative_to(ROOT).as_posix() for path in knowing} == {
        "core/families/describe.py",
        "core/network/networks.py",
        "core/network/replay_network.py",  # which is what the choice builds
        "core/network/picture_network.py",  # likewise, for samples with pictures
        "core/network/wrapper.py",  # its model, built as a derived family's is
    }


def outside_formats():
    return [path for path in SOURCE if "formats" not in path.relative_to(ROOT).parts]


def readers_of_attributes():
    """By an attribute's name, the files outside formats/ that read it."""
    readers = defaultdict(set)
    for path in outside_formats():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute):
                readers[node.attr].add(path.name)
    return readers


def true_attributes(form):
    holders = (form, form.container, form.weights)
    return {name for each in holders for name in dir(each) if getattr(each, name)}


def test_no_other_code_asks_whether_a_format_mixes_widths():
    """A fact that is EXL2's alone answers one question. One that many files read is that flag, by any name."""
    readers, exl2 = readers_of_attributes(), true_attributes(FORMATS["exl2"])
    others = [true_attributes(form) for name, form in FORMATS.items() if name != "exl2"]
    its_own = (exl2 - set.union(*others)) | (set.intersection(*others) - exl2)
    assert "unrepairable" in its_own
    assert {name: readers[name] for name in its_own if len(readers[name]) > 2} == {}
    assert not readers["mixed"] | readers["mix"]
    naming = re.compile(r"Exl2Format|Exl2Container|formats\.exl2 import")
    assert [path.name for path in outside_formats() if naming.search(path.read_text(encoding="utf-8"))] == []

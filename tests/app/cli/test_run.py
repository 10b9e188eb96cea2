import subprocess
import sys

import pytest
from tiny import tiny_model
from typer.testing import CliRunner

from bitlathe.app.cli.main import app
from bitlathe.core.errors import Refused
from bitlathe.core.evaluation.generation import generate
from bitlathe.core.events import Finished, parse_event
from bitlathe.core.project.file import load_project

PROJECT = '# Mine\nversion = 1\nmodel = "model"\noutput = "out"\nmethod = "awq"\ncalibration = "a.txt"\neval = false\n'


def bitlathe(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def project(tmp_path):
    tiny_model(tmp_path / "model", "llama", num_hidden_layers=1)
    (tmp_path / "a.txt").write_text("A few words are enough to run on. " * 5)
    (tmp_path / "a.bitlathe").write_text(PROJECT)
    return tmp_path / "a.bitlathe"


def test_a_project_runs_names_its_logs_and_its_export_answers(project, tmp_path):
    assert bitlathe("run", project, "--events", tmp_path / "events.jsonl").exit_code == 0
    (log,) = load_project(project).runs
    assert log.read_bytes() == (tmp_path / "events.jsonl").read_bytes()
    last = parse_event(log.read_bytes().splitlines()[-1])
    assert isinstance(last, Finished) and last.output == str(tmp_path / "out")

    with pytest.raises(Refused, match="--overwrite"):
        bitlathe("run", project)
    assert list(log.parent.iterdir()) == [log]
    assert bitlathe("run", project, "--overwrite").exit_code == 0
    assert load_project(project).runs == (log, *set(log.parent.iterdir()) - {log})
    assert project.read_text().startswith(PROJECT) and not load_project(project).job.overwrite

    answer = bitlathe("generate", tmp_path / "out", "--prompt", "Hello", "--max-tokens", 5).stdout
    assert answer == "".join(generate(tmp_path / "out", "Hello", 5)) + "\n" != "\n"


def test_a_refused_run_leaves_everything_as_it_was(project, tmp_path):
    (tmp_path / "a.txt").write_text("")
    before = set(tmp_path.iterdir())
    with pytest.raises(Refused, match="holds no text"):
        bitlathe("run", project)
    assert set(tmp_path.iterdir()) == before
    assert project.read_text() == PROJECT


def test_a_log_that_cannot_be_kept_does_not_stop_the_run(project, tmp_path):
    (tmp_path / "a.runs").write_text("In the way")
    assert "will not name this run" in bitlathe("run", project).stderr
    assert (tmp_path / "out/config.json").is_file()


def test_it_needs_no_qt(project):
    code = "import sys; sys.modules['PySide6'] = None; from bitlathe.app.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "run", project], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(load_project(project).runs) == 1

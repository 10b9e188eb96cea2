"""A GGUF export as a folder: what it holds, what is refused, and that a run can die while it is joined."""

import pytest
from gguf_models import GROUPS
from runs import run_small
from tiny import tiny_config

from bitlathe.core.errors import Refused, RunFailed
from bitlathe.core.exports.gguf import writer
from bitlathe.core.families.describe import describe
from bitlathe.core.formats.gguf.findings import losses

QUICK = {"format": "gguf", "method": "rtn"}


def test_a_run_that_dies_while_joining_resumes_and_can_be_replaced(shared_model, tmp_path, monkeypatch):
    model, output = shared_model("llama"), tmp_path / "out"
    run_small(model, tmp_path / "unbroken", **QUICK)
    (expected,) = (tmp_path / "unbroken").glob("*.gguf")
    with monkeypatch.context() as patch:
        patch.setattr(writer.Contents, "bands", lambda *_: iter(()))
        with pytest.raises(RunFailed):
            run_small(model, output, **QUICK)
    assert not output.exists()
    started = next(event for event in run_small(model, output, **QUICK) if event.type == "started")
    assert started.resumed_blocks == started.blocks
    assert (output / expected.name).read_bytes() == expected.read_bytes()
    assert expected.name.endswith("-Q4_K_M.gguf") and model.name not in expected.name
    assert f"FROM ./{expected.name}" in (output / "Modelfile").read_text()
    names = {path.name for path in output.iterdir()}
    assert names == {expected.name, "Modelfile", "README.md", "bitlathe-files.json", "bitlathe-run.jsonl"}

    with pytest.raises(Refused, match="--overwrite"):
        run_small(model, output, **QUICK, quant="Q8_0")
    run_small(model, output, **QUICK, quant="Q8_0", overwrite=True)
    assert [path.name.rpartition("-")[2] for path in output.glob("*.gguf")] == ["Q8_0.gguf"]


@pytest.mark.parametrize(
    ("family", "changes", "code"),
    [
        ("deepseek_v2", GROUPS | {"topk_method": "group_limited_greedy"}, "computed-otherwise"),
        ("mistral", {"sliding_window": 16}, "context-shortened"),
        ("deepseek_v2_lite", {}, None),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_named(family, changes, code):
    found = losses(describe(tiny_config(family, **changes)))
    assert [finding.code for finding in found] == ([code] if code else [])

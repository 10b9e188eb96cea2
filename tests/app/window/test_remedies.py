"""Every remedy that the window offers is one with which `check` then passes."""

import json

import pytest
from PySide6.QtWidgets import QLabel, QPushButton
from tiny import tiny_config

from bitlathe.core.repair.check import examine, is_refused
from bitlathe.core.settings import Target

WIDE = {"hidden_size": 4096, "intermediate_size": 10944, "num_attention_heads": 32, "num_key_value_heads": 8}
WIDE |= {"head_dim": 128, "num_hidden_layers": 32, "max_position_embeddings": 131072}
REFUSED = {
    "no such split": {"tp": 3},
    "too large": {"gpu": "RTX 3060", "context": 131072},
    "two faults": {"engine": "sglang", "format": "exl2", "context": 10**6},
    "settings that do not go together": {"format": "fp8", "zero_points": True},
}


@pytest.fixture
def wide(desk, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(tiny_config("llama", **WIDE)))
    desk.open()
    desk.choose_model(config)
    return desk


def passes(job):
    return not is_refused(examine(job.model, Target(**job.model_dump(include=set(Target.model_fields))), False).plan)


def test_review_offers_only_what_passes(wide):
    page, blank = wide.go("review"), wide.session.draft.job
    for settings in REFUSED.values():
        place, offered = 0, 1
        while place < offered:
            wide.session.update(job=blank.model_copy(update=settings))
            wide.until(page.remedies.isVisible)
            offered = len(page.remedies.remedies)
            assert not any("--" in each.advice for each in page.findings.findings if each.severity == "error")
            wide.click(page.remedies.use[place])
            assert passes(wide.session.draft.job) and not page.remedies.isVisible()
            place += 1


def test_a_fix_that_would_leave_the_export_too_large_cannot_be_chosen(wide):
    page = wide.go("target")
    wide.session.change(group_size=128, fix=False, gpu="RTX 3060", context=131072)
    wide.until(page.explanation.remedies.isVisible)
    fixes = page.explanation.fixes.widget()
    assert "Not enough" in [each.text() for each in fixes.findChildren(QLabel)] and not fixes.findChild(QPushButton)
    wide.click(page.explanation.remedies.use[0])
    assert passes(wide.session.draft.job)

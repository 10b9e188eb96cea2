import json

import pytest
from runs import findings, of_type, run_small, run_until_block, small_job
from vision_models import picture_bytes, seeing_model

from bitlathe.core.errors import Refused


def test_a_changed_picture_stops_a_resume_and_none_reaches_the_export(tmp_path):
    model, picture = seeing_model("llava", tmp_path / "model"), tmp_path / "secret-1.png"
    picture.write_bytes(picture_bytes(1))
    rows = [{"image": f"secret-{number}.png", "text": "A bridge."} for number in (1, 2)]
    (tmp_path / "secret.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"calibration": ("starter", str(tmp_path / "secret.jsonl")), "skip_bad_rows": True, "method": "awq"}
    run_until_block(small_job(model, tmp_path / "out", **settings), 0)

    picture.write_bytes(picture_bytes(2))
    with pytest.raises(Refused, match="Changed: the calibration pictures"):
        run_small(model, tmp_path / "out", **settings)
    picture.write_bytes(picture_bytes(1))
    events = run_small(model, tmp_path / "out", **settings)

    assert of_type(events, "started")[0].resumed_blocks
    assert "secret-2.png" in findings(events, "calibration-bad-rows")[0].message
    for path in (tmp_path / "out").iterdir():
        assert b"secret" not in path.read_bytes() and b"\x89PNG" not in path.read_bytes()

import re

import pytest

from bitlathe.core.events import Failed, Finished, Scores, Verdict
from bitlathe.core.project.sweeps import Candidate, CandidateResult, SweepFinished
from bitlathe.core.report.sweep import recommend, write_page


def outcome(name, size, kl, judged, loads=True, failed=None):
    finished = Finished(
        output=name,
        seconds=1,
        source_bytes=1000,
        size_bytes=size,
        quantized_share=1,
        scores=Scores(kl=kl, perplexity=1, source_perplexity=1, top1=1, tokens=1) if kl else None,
        checks=(),
        serve_command="",
        loads=loads,
        verdict=judged and Verdict(outcome=judged, basis="kl", part=0, low=0, high=1),
    )
    return CandidateResult(candidate=Candidate(settings={"format": name}), finished=finished, failed=failed)


POOR = Failed(status=1, message="Poor.")
CASES = {
    "the smallest that is as good": [("a", 9, 0.001, "as-good"), ("it", 6, 0.01, "as-good"), ("c", 4, 0.2, "worse")],
    "the closer of two equally large": [("a", 100, 0.01, "as-good"), ("it", 102, 0.005, "as-good")],
    "slightly worse": [("a", 9, 0.02, "slightly-worse"), ("it", 6, 0.04, "slightly-worse"), ("c", 4, 0.2, "worse")],
    "the lowest KL": [("it", 9, 0.02, "too-few-rows"), ("b", 4, 0.2, "worse")],
    "one that loads": [("a", 4, 0.01, "as-good", False), ("it", 9, 0.2, "worse", None)],
    "one with no error": [("a", 4, 0.01, "as-good", True, POOR), ("it", 9, 0.2, "worse")],
}


@pytest.mark.parametrize("case", CASES)
def test_the_rule(case):
    outcomes = [outcome(*each) for each in CASES[case]]
    assert recommend(outcomes)[0] == recommend(outcomes[::-1])[0] == "it"


def test_nothing_is_recommended_unscored():
    assert recommend([outcome("a", 4, None, None)]) == (None, "None is recommended, as none was scored by its KL.")


def test_the_plot_names_each_export_by_its_letter_and_those_that_touch_share_a_label(tmp_path):
    figures = {"far": (9000, 0.001), "<near>": (5000, 0.1), "nearer": (5001, 0.101)}
    outcomes = [outcome(name, *each, "worse") for name, each in figures.items()]
    result = SweepFinished(output="o", outcomes=outcomes, recommended="far", reason="<why>", report="")
    write_page(result, tmp_path / "sweep.html")
    page = (tmp_path / "sweep.html").read_text()
    assert re.findall(r'class="name letter".*?>(.*?)<', page) == ["A B", "C"]
    assert re.search(r'<tr class="recommended"><td><strong>C</strong></td>\s*<td class="">far<', page)
    assert "<why>" not in page

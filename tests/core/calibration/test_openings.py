from runs import of_type, run_small

from bitlathe.core.calibration.openings import openings


def test_the_commonest_tokens_each_open_a_sample():
    assert openings([[1, 2, 3, 3, 3, 3, 2, 4], [5, 3, 2, 6, 7, 8, 9, 10]]) == [[3], [2]]


def test_samples_that_all_begin_alike_need_none():
    assert openings([[0, *range(1, 50)], [0, *range(50, 99)]]) == []


def test_best_shows_them_to_mixtures_alone(shared_model, tmp_path, monkeypatch):
    drawn = type("Samples", (), {"ids": [[*range(3, 83)], [*range(83, 163)]], "findings": []})
    monkeypatch.setattr("bitlathe.core.preparation.draw_samples", lambda *_: drawn)

    def tokens(family, method):
        events = run_small(shared_model(family), tmp_path / f"{family}-{method}", method=method)
        return of_type(events, "layer")[0].tokens

    assert (tokens("granitemoe", "best"), tokens("granitemoe", "gptq"), tokens("llama", "best")) == (180, 160, 160)

from collections import Counter

import pytest
from bpe import bpe_tokenizer

from bitlathe.core.calibration.samples import scoring_samples
from bitlathe.core.calibration.starter import starter_passages


def passages(part):
    return [" ".join(text.split()) for kind in starter_passages(part).values() for text in kind]


@pytest.fixture(scope="module")
def tokenizer():
    return bpe_tokenizer(passages("scoring"), 8000)


def phrases(part, size=120):
    return {text[start : start + size] for text in passages(part) for start in range(len(text) - size)}


def test_no_passage_repeats_and_scoring_shares_none():
    everything = passages("calibration") + passages("scoring")
    assert len(everything) > 50
    assert [text for text, count in Counter(everything).items() if count > 1] == []
    assert not phrases("calibration") & phrases("scoring")


def test_the_default_is_filled_without_a_finding(draw):
    samples = draw()
    assert [len(ids) for ids in samples.ids] == [512] * 128
    assert len(set(map(tuple, samples.ids))) == 128
    assert samples.findings == ()
    assert draw(seed=1).ids != samples.ids == draw().ids


def test_the_first_samples_are_one_of_each_kind(draw, tokenizer):
    kinds = starter_passages("calibration")
    samples = draw(samples=len(kinds), seq_len=32, chat_template=False)
    texts = [tokenizer.decode(ids[1:]).rstrip("\ufffd") for ids in samples.ids]
    assert all(text in "\n\n".join(kind) for text, kind in zip(texts, kinds.values(), strict=True))


def test_its_conversations_go_through_the_template(draw, tokenizer):
    samples = draw(shuffle=False).ids
    assert tokenizer.decode(samples[0]).startswith("<s>[user]")
    assert "</s>[assistant]" in tokenizer.decode(samples[0])
    assert all(ids.count(tokenizer.bos_token_id) == 1 for ids in samples)


def test_text_is_not_repeated_to_fill_a_count(draw, tokenizer):
    samples = draw(samples=10_000, chat_template=False)
    whole = "".join(text + "\n\n" for kind in starter_passages("calibration").values() for text in kind)
    assert 0.99 < samples.tokens / len(tokenizer(whole).input_ids) < 1.01
    assert [finding.code for finding in samples.findings] == ["calibration-few-samples"]


def test_scoring_windows_are_whole_and_from_the_scoring_part(tokenizer):
    windows = scoring_samples(None, tokenizer, 8, 128)
    assert [len(ids) for ids in windows] == [128] * 8
    whole = "".join(text + "\n\n" for kind in starter_passages("scoring").values() for text in kind)
    assert all(tokenizer.decode(ids[1:]).strip("\ufffd") in whole for ids in windows)

"""What ten pictures in the calibration data do for SmolVLM-256M-Instruct, scored by transformers alone.

    python tests/benchmarks/pictures.py WORK TEXT                                   # text alone, and with the pictures
    python tests/benchmarks/pictures.py WORK TEXT --choosing --weights 0.25 1 4     # other weights, on other pictures

It needs scikit-image, whose sample pictures are in the public domain or CC0. WORK keeps the towers' outputs, the
original's answers and the exports, so a second call only scores. `--edge` is the processor's longest edge: the
model's own 2,048 gives up to 17 tiles a picture, and 1,024 up to 5.
"""

import argparse
import json
import shutil
import sys
from copy import deepcopy
from pathlib import Path
from unittest import mock

import skimage
import torch
from huggingface_hub import snapshot_download
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import bitlathe
from bitlathe.core.evaluation.seeing import encoders_of
from bitlathe.core.run.block import token_weights
from bitlathe.core.run.preparation import Prepared

sys.path.insert(0, str(Path(__file__).parent / "peers"))
from decode import decode

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CALIBRATING = ("astronaut", "brick", "cell", "coffee", "coins", "color", "grass", "hubble", "motorcycle_left", "page")
CHOOSING = ("camera", "gravel", "ihc", "logo", "moon")
SCORING = ("chelsea", "clock", "horse", "microaneurysms", "phantom", "retina", "rocket", "text")
QUESTION = "Can you tell me what is in this image?"
ANSWERS, ANSWER_TOKENS = 4, 40  # for each picture, drawn from the original
WINDOWS, WINDOW = 8, 512


def picture_path(name):
    return next(Path(skimage.__file__).parent.glob(f"data/{name}*.[pj][np]g"))


def model_with_edge(work, edge):
    folder = work / "model"
    if not folder.exists():
        shutil.copytree(snapshot_download(MODEL, local_files_only=True), folder)
        settings = folder / "preprocessor_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"size": {"longest_edge": edge}}))
    return folder


def export(work, model, samples, weight):
    """`weight` is None for text alone, and 0 for the pictures at bitlathe's own weight."""
    output = work / f"export-{samples}-{weight}"
    if output.exists():
        return output
    pictures = work / "pictures"
    pictures.mkdir(exist_ok=True)
    for name in CALIBRATING:
        shutil.copy(picture_path(name), pictures)

    def keep_features(prepared, _work):
        for encoder in encoders_of(prepared.samples):
            encoder.folder = work / "features"
        shown = sum(len(sample.picture_places) for sample in prepared.samples)
        text = sum(map(len, prepared.samples)) - shown
        print(f"{text} tokens of text, and {shown} of pictures at {token_weights.picture_weight(prepared.samples):.3g}")

    data = {"samples": samples}
    if weight is not None:
        data = {"samples": samples + len(CALIBRATING), "calibration": ["starter", str(pictures)]}
    weigh = (lambda _: weight) if weight else token_weights.picture_weight
    with mock.patch.object(Prepared, "save_features_in", keep_features):  # noqa: SIM117
        with mock.patch.object(token_weights, "picture_weight", weigh):
            bitlathe.quantize(model, output, eval=False, **data)
    return output


def saved(path, make):
    if not path.exists():
        torch.save(make(), path)
    return torch.load(path)


def question_and_answers(model, processor, name):
    """The prompt's embeddings [1, tokens, hidden], and the ids of the answers."""
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(picture_path(name)).convert("RGB")], return_tensors="pt")
    given = {}
    language = model.model.text_model
    with language.register_forward_pre_hook(lambda _, _args, kwargs: given.update(kwargs), with_kwargs=True):
        outputs = model(**inputs, use_cache=True, logits_to_keep=1)
    cache, logits = outputs.cache, outputs.logits[:, -1].expand(ANSWERS, -1)
    cache.batch_repeat_interleave(ANSWERS)
    generator, drawn = torch.Generator().manual_seed(0), []
    for _ in range(ANSWER_TOKENS):
        drawn.append(torch.multinomial(logits.softmax(-1), 1, generator=generator))
        logits = model(input_ids=drawn[-1], cache=cache, use_cache=True).logits[:, -1]
    return given["inputs_embeds"], torch.cat(drawn, 1)


def on_answers(language, end, embeddings, answers):
    """The last hidden states [tokens, hidden] that predict the answers, each up to its end."""
    asked = language(inputs_embeds=embeddings, use_cache=True)
    cache = deepcopy(asked.cache)
    cache.batch_repeat_interleave(len(answers))
    rest = language(input_ids=answers[:, :-1], cache=cache).last_hidden_state
    hidden = torch.cat([asked.last_hidden_state[:, -1:].expand(len(answers), -1, -1), rest], 1)
    ends = (answers == end).long()
    return hidden[ends.cumsum(1) - ends == 0]


def kl(head, expected, actual):
    """The mean over all tokens, and each part's own."""
    sums = []
    for theirs, ours in zip(expected, actual, strict=True):
        theirs, ours = head(theirs).log_softmax(-1), head(ours).log_softmax(-1)
        sums.append(float((theirs.exp() * (theirs - ours)).sum()))
    counts = [len(each) for each in expected]
    return sum(sums) / sum(counts), [total / count for total, count in zip(sums, counts, strict=True)]


@torch.no_grad()
def score(work, folder, exports, names, text):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    processor = AutoProcessor.from_pretrained(folder)
    language, end = model.model.text_model, processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    asked = [saved(work / f"{n}.pt", lambda n=n: question_and_answers(model, processor, n)) for n in names]
    ids = processor.tokenizer(text.read_text(encoding="utf-8")[: 8 * WINDOWS * WINDOW], verbose=False)["input_ids"]
    windows = torch.tensor(ids[: WINDOWS * WINDOW]).view(WINDOWS, 1, WINDOW)

    def hidden():
        of_text = [language(input_ids=window, use_cache=False).last_hidden_state[0] for window in windows]
        return [on_answers(language, end, *each) for each in asked], of_text

    expected = saved(work / f"original-{names[0]}-{text.stem}.pt", hidden)
    print(f"{sum(map(len, expected[0]))} tokens of answers about {len(names)} pictures; {WINDOWS * WINDOW} of text")
    first = None
    for label, path in exports.items():
        _, tensors, modules = decode(path)
        model.load_state_dict(tensors)  # all of them, as AWQ's scales are folded into the norms
        assert modules
        actual = saved(work / f"states-{path.name}-{names[0]}-{text.stem}.pt", hidden)
        (pictures, each), (prose, _) = (kl(model.lm_head, *pair) for pair in zip(expected, actual, strict=True))
        first = first or (pictures, prose, each)
        better = sum(ours < theirs for ours, theirs in zip(each, first[2], strict=True))
        print(
            f"{label}: KL on answers {pictures:.4f} ({pictures / first[0]:.2f}; lower on {better} pictures), "
            f"on text {prose:.4f} ({prose / first[1]:.2f})",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("text", type=Path, help="to score on, such as WikiText-2's test part, or its validation part")
    parser.add_argument("--choosing", action="store_true", help="score on the pictures for choosing a weight")
    parser.add_argument("--weights", type=float, nargs="*", default=[0.0], help="0 is bitlathe's own")
    parser.add_argument("--samples", type=int, default=32, help="of the starter text")
    parser.add_argument("--edge", type=int, default=1024)
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    folder = model_with_edge(options.work, options.edge)
    exports = {"text alone": export(options.work, folder, options.samples, None)}
    for weight in options.weights:
        exports[f"pictures at {weight or 'the default'}"] = export(options.work, folder, options.samples, weight)
    score(options.work, folder, exports, CHOOSING if options.choosing else SCORING, options.text)


if __name__ == "__main__":
    main()

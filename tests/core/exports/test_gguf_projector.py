"""A vision model's GGUF export has a second file. tests/llama_cpp holds what it computes to transformers."""

import json
import shutil

import gguf
import pytest
import torch
from runs import findings, of_type, run_small, small_job
from safetensors.torch import load_file, save_file
from tiny import tiny_config

import bitlathe
from bitlathe.app.jobs.candidates import parse_candidate
from bitlathe.core.checkpoint.files.gguf_files import find_gguf, find_projector
from bitlathe.core.checkpoint.sources.source import Source
from bitlathe.core.errors import Refused
from bitlathe.core.families.describe import describe
from bitlathe.core.formats.gguf.projectors.table import PROJECTORS, processor_keys
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.run.sweep.sweep import sweep
from bitlathe.core.serving import launch
from bitlathe.core.serving.options import ServerOptions
from bitlathe.core.settings import Target

QUICK = {"format": "gguf", "method": "rtn"}
PRIVATE = "/home/someone/holiday-pictures"
NORM = "vision_tower.vision_model.post_layernorm.weight"


def update(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def made(shared_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("projector")
    model = shutil.copytree(shared_model("gemma3"), folder / "model")
    update(model / "config.json", _name_or_path=PRIVATE)
    update(model / "preprocessor_config.json", note=PRIVATE)
    return model, folder / "out", run_small(model, folder / "out", **QUICK)


def test_the_run_names_both_files_and_nothing_private(made):
    _, output, events = made
    file, finished = find_gguf(output), events[-1]
    projector = find_projector(file)
    assert projector.name == f"mmproj-{file.name.replace('Q4_K_M', 'BF16')}"
    assert finished.size_bytes == file.stat().st_size + projector.stat().st_size
    assert finished.serve_command.startswith(f"llama-server -m {file} --mmproj {projector} ")
    assert projector.name in json.loads((output / "bitlathe-files.json").read_text())["files"]
    card = (output / "README.md").read_text()
    assert f"--mmproj ./{projector.name}" in card and "image-text-to-text" in card and "takes only text" in card
    assert f"\n# FROM ./{projector.name}\n" in (output / "Modelfile").read_text()
    assert not any(PRIVATE.encode() in path.read_bytes() for path in output.iterdir())
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(projector).tensors}
    assert (types["v.blk.0.ffn_up.weight"], types["v.patch_embd.weight"]) == ("BF16", "F32")


def test_the_plan_counts_it_from_the_config_alone_as_check_does_from_the_file(made):
    model, output, _ = made
    target = Target(format="gguf", gpu="cpu", gpu_memory="8GB")
    plan, files = make_plan(Source(model).architecture, target), list(output.glob("*.gguf"))
    assert plan.size_bytes - plan.header_bytes == sum(
        each.stat().st_size - gguf.GGUFReader(each).data_offset for each in files
    )
    without = make_plan(plan.source, target.model_copy(update={"allow": ("text-only",)}))
    assert plan.gpu_bytes - without.gpu_bytes == plan.tower_file.data_bytes
    assert plan.fit.overhead_bytes > without.fit.overhead_bytes
    checked = bitlathe.check(output, gpu="cpu", gpu_memory="8GB")
    assert checked["size_bytes"] == sum(each.stat().st_size for each in files) and checked["loads"]
    assert checked["gpu_bytes"] == plan.gpu_bytes


def test_a_size_holds_both_files(made, tmp_path):
    size = made[2][-1].size_bytes
    assert 0.97 * size < run_small(made[0], tmp_path / "out", **QUICK, size=f"{size / 1000}kB")[-1].size_bytes <= size
    with pytest.raises(Refused, match=r"leave out its vision tower's .* with --allow text-only"):
        run_small(made[0], tmp_path / "small", **QUICK, size="100kB")


def test_each_candidate_of_a_sweep_has_its_own(made, tmp_path):
    candidates = [parse_candidate(f"--format gguf --method rtn --quant {quant}") for quant in ("Q4_0", "Q8_0")]
    messages = list(sweep(small_job(made[0], tmp_path / "sweep"), candidates))
    ends = [each.event for each in of_type(messages, "candidate") if each.event.type == "finished"]
    assert len(ends) == 2
    for finished in ends:
        file = find_gguf(finished.output)
        assert find_projector(file).read_bytes() == find_projector(find_gguf(made[1])).read_bytes()
        assert f"--mmproj {find_projector(file)} " in finished.serve_command


def test_a_large_picture_is_kept_within_the_context():
    model = describe(tiny_config("qwen3_vl", max_position_embeddings=32768))
    flags = [make_plan(model, Target(format="gguf", context=context)).fit.flags for context in (None, 8192)]
    assert flags == [("-c", "4096", "--image-max-tokens", "2048"), ("-c", "8192")]


def without_norm(tensors):
    del tensors[NORM]


def in_weights(change):
    def damage(model):
        tensors = load_file(model / "model.safetensors")
        change(tensors)
        save_file(tensors, model / "model.safetensors")

    return damage


def in_tower(**changes):
    return lambda model: update(model / "config.json", vision_config=tiny_config("gemma3")["vision_config"] | changes)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (in_weights(without_norm), "lack vision_tower.post_layernorm.weight"),
        (in_weights(lambda tensors: tensors.update({NORM: torch.ones(3)})), r"is \[3\], but config.json implies"),
        (in_weights(lambda tensors: tensors.update({"vision_tower.scale": torch.ones(3)})), "no place for"),
        (in_tower(hidden_act="relu"), "the activation 'relu'"),
        (in_tower(patch_size=[4, 4]), "patch_size is"),
        (lambda model: (model / "preprocessor_config.json").unlink(), "no readable preprocessor_config.json"),
        (lambda model: update(model / "preprocessor_config.json", image_std=[0, "a"]), "not sound"),
    ],
)
def test_a_tower_that_cannot_be_written_is_refused_before_the_run(made, tmp_path, damage, cause):
    damage(model := shutil.copytree(made[0], tmp_path / "model"))
    with pytest.raises(Refused, match=f"{cause}.*--allow text-only"):
        run_small(model, tmp_path / "out", **QUICK)
    assert list(tmp_path.iterdir()) == [model]


def test_text_only_leaves_any_tower_out_and_is_needed_for_another_kind(made, tmp_path):
    events = run_small(made[0], tmp_path / "out", **QUICK, allow=("text-only",))
    (file,) = (tmp_path / "out").glob("*.gguf")
    assert file.read_bytes() == find_gguf(made[1]).read_bytes()
    assert "mmproj" not in events[-1].serve_command and not findings(events, "projector-file")
    assert made[2][-1].takes_pictures and not events[-1].takes_pictures
    assert "--allow text-only" in (tmp_path / "out" / "README.md").read_text()
    (error,) = (each for each in make_plan(describe(tiny_config("llava")), Target(format="gguf")).findings)
    assert (error.code, error.severity) == ("text-only", "error") and "its kind of tower" in error.message


def served_words(output, monkeypatch, **options):
    monkeypatch.setattr(launch.Program, "find", lambda _: None)
    served = launch.Served(output, find_gguf(output), Target())
    return launch.plan_launch(served, ServerOptions(**options)).words


def codes(output):
    return [each["code"] for each in bitlathe.check(output)["findings"] if "projector" in each["code"]]


def test_serve_and_check_use_only_a_projector_that_is_whole_and_the_models(made, tmp_path, monkeypatch):
    output = shutil.copytree(made[1], tmp_path / "out")
    projector = find_projector(find_gguf(output))
    assert served_words(output, monkeypatch)[3:5] == ("--mmproj", str(projector)) and codes(output) == []

    reader = gguf.GGUFReader(projector, "r+")
    reader.fields["clip.vision.projection_dim"].parts[-1][0] += 1
    reader.data.flush()
    del reader
    assert "--mmproj" not in served_words(output, monkeypatch) and codes(output) == ["projector-unused"]

    projector.write_bytes(projector.read_bytes()[:-100])
    with pytest.raises(Refused, match="--allow projector-damaged"):
        served_words(output, monkeypatch)
    assert "--mmproj" not in served_words(output, monkeypatch, allow=("projector-damaged",))

    projector.unlink()
    assert codes(output) == ["projector-unused"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a-Q4_K_M mmproj-a-BF16 b-Q8_0 mmproj-b-BF16", "mmproj-a-BF16"),
        ("a.IQ2_M a.Q8_0 a.mmproj-Q8_0 a.mmproj-f16", "a.mmproj-f16"),
        ("a-Q4_0-00001-of-00002 a-Q4_0-00002-of-00002 mmproj-F32 mmproj-F16", "mmproj-F16"),
        ("a-Q4_K_M b-Q8_0 mmproj-b-BF16 mmproj-F16", None),
        ("a-Q4_K_M", None),
    ],
)
def test_which_projector_in_a_folder_is_the_first_models(tmp_path, names, expected):
    paths = [tmp_path / f"{name}.gguf" for name in names.split()]
    for path in paths:
        path.touch()
    assert find_projector(paths[0]) == (expected and tmp_path / f"{expected}.gguf")


@pytest.mark.parametrize(
    "settings",
    [{}, {"image_mean": 0.25, "rescale_factor": 1 / 127.5}, {"do_normalize": False}, {"do_rescale": False}],
)
def test_the_keys_normalize_a_pixel_as_the_processor_does(settings):
    from PIL import Image
    from transformers import Gemma3ImageProcessorPil

    colour = torch.tensor([10, 130, 250])
    picture = Image.new("RGB", (8, 8), tuple(colour.tolist()))
    expected = Gemma3ImageProcessorPil(**settings)(picture, return_tensors="pt")["pixel_values"][0, :, 0, 0]
    mean, deviation = map(torch.tensor, processor_keys(PROJECTORS["gemma3"], settings).values())
    torch.testing.assert_close((colour / 255 - mean) / deviation, expected)

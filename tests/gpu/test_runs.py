"""Whole runs on tiny models, on a GPU against the CPU."""

import pytest
import torch
from exports import divergence, log_probabilities, quantized, random_ids
from runs import findings, of_type, run_small, run_until_block, small_job, weight_files
from tiny import tiny_model

import bitlathe
from bitlathe.core.checkpoint.opening import open_checkpoint
from bitlathe.core.evaluation.generation_model import Decoder

CALIBRATED = {"samples": 16, "seq_len": 128}


def assert_as_good_as_the_cpus(source, folder, events, settings):
    """By transformers on the CPU where it can open the export, and by the run's own score."""
    assert not findings(events, "kernel-fallback") and of_type(events, "started")[0].device.startswith("cuda")
    reported = run_small(source, folder / "cpu", **settings)[-1].scores.kl
    assert events[-1].scores.kl == pytest.approx(reported, rel=0.25, abs=0.002)  # a GPU scores in bfloat16
    if settings.get("format") in ("exl2", "gguf"):
        assert bitlathe.evaluate(folder / "gpu", source, device="cpu")["kl"] == pytest.approx(reported, rel=0.25)
        return
    original, on_gpu, on_cpu = (log_probabilities(each, random_ids(8, 128)) for each in (source, *sides(folder)))
    assert divergence(original, on_gpu) == pytest.approx(divergence(original, on_cpu), rel=0.25)


def sides(folder):
    return folder / "gpu", folder / "cpu"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"method": "rtn"}),
        ("llama", {"method": "awq"}),
        ("gemma2", {"method": "gptq", "format": "gptq"}),
        ("mixtral", {"method": "awq+gptq", "format": "compressed-tensors"}),
        ("deepseek_v3", {"method": "best"}),
        ("mixtral", {"format": "fp8", "activations": "static"}),
        ("qwen2", {"format": "fp8-channel"}),
        ("deepseek_v2", {"format": "fp8-block"}),
        ("deepseek_v2", {"format": "nvfp4"}),
        ("qwen3", {"format": "nvfp4-a16", "method": "best", "head_bits": 4, "kv_cache": "fp8"}),
        ("llama", {"format": "int8", "attention_format": "fp8-channel"}),
        ("phi3", {"format": "exl2"}),
        ("granitemoe", {"format": "gguf", "quant": "Q3_K_M"}),
        ("granitemoe", {"format": "gguf", "quant": "IQ3_XXS"}),
        ("llama", {"format": "gptq", "size": "1.4MB"}),
    ],
    ids=str,
)
def test_a_run_is_as_good_as_the_cpus(on_gpu, shared_model, tmp_path, family, settings):
    source, settings = shared_model(family), CALIBRATED | settings | {"eval": True}
    with on_gpu() as card:
        events = run_small(source, tmp_path / "gpu", device=str(card.device), **settings)
    assert_as_good_as_the_cpus(source, tmp_path, events, settings)


def test_a_deepseek_run_with_tritons_own_kernels_is_as_good_as_the_cpus(on_gpu, tmp_path, monkeypatch):
    """Small even for a tiny model, since the simulated GPU interprets each kernel."""
    monkeypatch.setattr("bitlathe.core.evaluation.windows.SCORING_WINDOWS", 1)
    widths = dict.fromkeys(("hidden_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank"), 64)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "qk_rope_head_dim": 32, "v_head_dim": 32}
    one_block = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_experts_per_tok": 4}
    source = tiny_model(tmp_path / "model", "deepseek_v2", **widths, **heads, **one_block)
    settings = CALIBRATED | {"group_size": 64, "eval": True}
    with on_gpu(triton=True) as card:
        events = run_small(source, tmp_path / "gpu", device=str(card.device), **settings)
    assert getattr(card, "triton_launches", 1)
    assert_as_good_as_the_cpus(source, tmp_path, events, settings)


def test_a_card_without_bfloat16_computes_in_float32(on_gpu, shared_model, tmp_path):
    source, settings = shared_model("mixtral"), CALIBRATED | {"eval": True}
    with on_gpu(sm=(7, 5)) as card, pytest.MonkeyPatch.context() as patch:
        patch.setattr("bitlathe.core.system.devices._BFLOAT16_SM", (99, 0))  # a real card may well have it
        events = run_small(source, tmp_path / "gpu", device=str(card.device), **settings)
    assert of_type(events, "started")[0].dtype == "float32"
    assert_as_good_as_the_cpus(source, tmp_path, events, settings)


@pytest.mark.parametrize("settings", [{"method": "best"}, {"format": "exl2"}], ids=str)
def test_a_resumed_run_writes_the_same_bytes(on_gpu, shared_model, tmp_path, settings):
    """Both of these take gradients, which a GPU's fused attention does not repeat exactly."""
    source, (whole, resumed) = shared_model("mixtral"), (tmp_path / name / "out" for name in "ab")
    with on_gpu() as card:
        settings = settings | {"device": str(card.device)}
        run_small(source, whole, **settings)
        run_until_block(small_job(source, resumed, **settings), 0)
        assert not findings(run_small(source, resumed, **settings), "measurements-reused")
    assert weight_files(whole) == weight_files(resumed)
    measured = [[path.read_bytes() for path in out.glob("*measurements*")] for out in (whole, resumed)]
    assert measured[0] == measured[1]


def test_experts_that_come_to_the_card_for_each_use_give_the_same_bytes(on_gpu, shared_model, tmp_path, monkeypatch):
    with on_gpu() as card:
        settings = {"method": "best", "device": str(card.device)}
        run_small(shared_model("mixtral"), tmp_path / "resident", **settings)
        monkeypatch.setattr("bitlathe.core.network.network.RESIDENT_EXPERTS", 0)
        run_small(shared_model("mixtral"), tmp_path / "fetched", **settings)
    assert weight_files(tmp_path / "fetched") == weight_files(tmp_path / "resident")


def test_tf32_in_the_environment_changes_nothing(on_gpu, shared_model, tmp_path, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    with on_gpu() as card:
        run_small(shared_model("llama"), tmp_path / "off", device=str(card.device))
        torch.backends.cuda.matmul.allow_tf32 = True
        run_small(shared_model("llama"), tmp_path / "on", device=str(card.device))
    assert weight_files(tmp_path / "on") == weight_files(tmp_path / "off")
    assert torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_generation_follows_the_decoded_weights(on_gpu, shared_model, tmp_path, family):
    source, ids = shared_model(family), random_ids(1, 16)
    export = quantized(source, tmp_path / "export")
    with on_gpu() as card:
        decoder = Decoder(open_checkpoint(export), card.device, torch.bfloat16)
        cache, tokens = decoder.new_cache(), ids[0].tolist()
        actual = torch.stack([decoder.next_logits([token], cache) for token in tokens]).float().log_softmax(-1).cpu()
    decoded, original = (log_probabilities(folder, ids)[0] for folder in (export, source))
    assert divergence(decoded, actual) < 0.25 * divergence(decoded, original)


@pytest.mark.parametrize(
    "settings", [{"format": "gptq"}, {"format": "fp8-block"}, {"format": "exl2"}, {"quant": "IQ4_XS"}], ids=str
)
def test_each_kind_of_export_answers_and_is_scored(on_gpu, shared_model, tmp_path, settings):
    source = shared_model("llama")
    kl = run_small(source, tmp_path / "export", eval=True, **settings)[-1].scores.kl
    with on_gpu() as card:
        assert "".join(bitlathe.generate(tmp_path / "export", "Hello", max_tokens=4, device=str(card.device)))
        scores = bitlathe.evaluate(tmp_path / "export", source, device=str(card.device))
    assert scores["kl"] == pytest.approx(kl, rel=0.25, abs=0.002)

"""The G that the default method finds for queries and keys, against autograd through transformers' own attention."""

from functools import partial

import pytest
import torch
from runs import all_finite, edit_weights, findings, run_small
from streamed import load_whole, streamed_logits
from tiny import tiny_model

from bitlathe.core.architecture.description import Rows
from bitlathe.core.checkpoint.quantized.reader import Export
from bitlathe.core.checkpoint.sources.source import Source
from bitlathe.core.network.batching import Batching
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.network import Network
from bitlathe.core.network.networks import network_for
from bitlathe.core.network.sample import Sample
from bitlathe.core.network.states import embedded
from bitlathe.core.run.block import attention_probe, solve
from bitlathe.core.system.ranks import Ranks

SAMPLES = [[*range(first, first + length)] for first, length in ((5, 40), (60, 30), (200, 30))]


def probed(folder, tmp_path):
    checkpoint = Source(folder)
    network, block = network_for(checkpoint, torch.device("cpu"), torch.float32), checkpoint.architecture.blocks[0]
    states = embedded(tmp_path / "in", network, checkpoint, [Sample(ids) for ids in SAMPLES])
    loaded = LoadedBlock(network, 0, checkpoint.block(0), Batching(tokens=64, expert_bytes=1, threads=1), Ranks())
    linears = attention_probe.probed_linears(block, block.inputs)
    with pytest.raises(StopIteration) as end:
        next(attention_probe.probe_attention(loaded, states, linears))
    return {name: torch.block_diag(*tiles) for name, tiles in end.value.value.items()}


def by_transformers(folder, name):
    model, outputs, total = load_whole(folder), [], 0
    for each in (name, "self_attn.o_proj"):
        model.model.layers[0].get_submodule(each).register_forward_hook(lambda _, __, output: outputs.append(output))
    for seed, ids in enumerate(SAMPLES[: attention_probe.SAMPLES]):
        with torch.enable_grad():
            model(inputs_embeds=model.model.embed_tokens(torch.tensor([ids])).detach().requires_grad_())
        noise = torch.randn(outputs[-1].shape, generator=torch.Generator().manual_seed(seed))
        gradients = torch.autograd.grad(outputs[-1], outputs[-2], noise)[0][0]
        total += gradients.T @ (gradients / gradients.norm(dim=1, keepdim=True).clamp(min=1e-18))
    return total, model.model.layers[0].self_attn.head_dim, model.config.num_key_value_heads


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "q_proj"), ("llama", "v_proj"), ("qwen3", "k_proj"), ("phi3", "qkv_proj")]
)
def test_g_is_autograds_within_each_head_and_the_output_projections_for_values(shared_model, tmp_path, family, name):
    found = probed(shared_model(family), tmp_path)[f"self_attn.{name}"].tril(-1)  # damping moves only the diagonal
    whole, head, kv_heads = by_transformers(shared_model(family), f"self_attn.{name}")
    expected = whole.tril(-1) * torch.block_diag(*[torch.ones(head, head)] * (len(whole) // head))
    if "v" in name:
        weight = Source(shared_model(family)).block(0)["self_attn.o_proj.weight"].float()
        by_query = torch.stack([each.T @ each for each in weight.split(head, 1)])
        values = slice(-head * kv_heads, None)
        of_values = torch.block_diag(*by_query.unflatten(0, (kv_heads, -1)).sum(1)).tril(-1)
        torch.testing.assert_close(found[values, values], of_values)
        found[values, values] = expected[values] = 0
    assert found.bool().equal(expected.bool())
    assert (found * expected.norm() - expected * found.norm()).norm() <= 0.01 * expected.norm() * found.norm()


@pytest.mark.parametrize(("family", "skipped"), [("deepseek_v2", False), ("llama", True)])
def test_a_latent_and_attention_that_is_kept_are_not_probed(shared_model, family, skipped):
    block = Source(shared_model(family)).architecture.blocks[0]
    assert not attention_probe.probed_linears(block, block.inputs[2:] if skipped else block.inputs)


def test_a_head_that_reaches_into_the_next_tile_has_its_g_in_both(monkeypatch):
    monkeypatch.setattr(attention_probe, "TILE", 8)
    tiles, fishers = [torch.zeros(8, 8), torch.zeros(7, 7)], torch.rand(2, 6, 6) + 1
    attention_probe._set_values(tiles, fishers, Rows(run=6, start=3, stride=6))
    within = torch.block_diag(*map(torch.ones_like, tiles))
    assert torch.block_diag(*tiles).equal(torch.block_diag(torch.zeros(3, 3), *fishers) * within)


def test_it_brings_a_model_whose_queries_fill_few_directions_closer(tmp_path, monkeypatch):
    def narrow(tensors):
        """Like a trained model's, each head's queries and keys have one strong direction."""
        chance = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        for name, weight in tensors.items():
            if "q_proj" in name or "k_proj" in name:
                weight += 3 * chance(len(weight), 1) * weight[:1].clone()

    source = edit_weights(tiny_model(tmp_path / "model", "llama", rope_theta=1e9), narrow)
    ids, errors = torch.randint(4, 512, (16, 64), generator=torch.Generator().manual_seed(0)), []
    for name in ("probed", "plain"):
        run_small(source, tmp_path / name, samples=32, skip=("mlp",))
        original, quantized = (streamed_logits(each, ids) for each in (Source(source), Export(tmp_path / name)))
        errors.append((quantized - original).square().mean())
        monkeypatch.setattr(solve, "probed_linears", lambda *_: [])
    assert errors[0] < 0.9 * errors[1]


def test_a_derived_familys_attention_may_have_no_gradients(today_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Network, "run_until", lambda *given, run_until=Network.run_until: run_until(*given).detach())
    events = run_small(today_model("gemma4-edge"), tmp_path / "out")
    assert {each.severity for each in findings(events, "no-gradients")} == {"info"}
    assert all_finite(tmp_path / "out")

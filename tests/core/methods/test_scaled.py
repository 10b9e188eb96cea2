from dataclasses import replace

import pytest
import torch
from streamed import IDS
from tiny import FAMILY_NAMES

from bitlathe.core.architecture.description import Fold, Input, source_rows
from bitlathe.core.checkpoint.sources.source import Source
from bitlathe.core.methods.scaled import ScaledBlock
from bitlathe.core.network.networks import network_for
from bitlathe.core.run.block.observe import columns_of

CPU = torch.device("cpu")


def randomly_scaled(architecture, index, weights, without_bystanders=False):
    block, generator = architecture.blocks[index], torch.Generator().manual_seed(index)
    scaled = ScaledBlock(weights, torch.float32)
    for input_ in block.inputs:
        columns, rows = columns_of(block, input_), input_.fold.rows
        tied = torch.tensor(source_rows(rows, columns)) if rows else torch.arange(columns)
        input_ = replace(input_, bystanders=()) if without_bystanders else input_
        for each in map(input_.of_expert, range(block.experts.count)) if input_.per_expert else [input_]:
            sizes, signs = torch.randn(2, int(tied.max()) + 1, generator=generator)[:, tied]
            scaled.fold(each, sizes.exp() * (signs.sign() if input_.fold.signed else 1))
        if input_.fold.rotates:
            noise = torch.randn(columns // (rows.run * rows.repeat), rows.run, rows.run, generator=generator)
            scaled.rotate(input_, torch.linalg.qr(noise).Q + 0.2 * noise / rows.run**0.5)
    return scaled.plain()


def logits_and_routing(checkpoint, change):
    architecture, chosen = checkpoint.architecture, []
    network = network_for(checkpoint, CPU, torch.float32)
    hidden = network.embedder(checkpoint)(IDS)
    for index, description in enumerate(architecture.blocks):
        block = network.build_block(index, change(architecture, index, checkpoint.block(index)))
        if description.experts:
            experts = block.get_submodule(network.module_path(description.experts.module))
            experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].sort().values.tolist()))
        hidden = network.run_block(index, block, hidden)
    return network.head(checkpoint)(hidden), chosen


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_scaling_and_rotating_change_neither_logits_nor_routing(shared_model, family):
    checkpoint = Source(shared_model(family))
    logits, routing = logits_and_routing(checkpoint, lambda _architecture, _index, weights: weights)
    scaled_logits, scaled_routing = logits_and_routing(checkpoint, randomly_scaled)
    assert (scaled_logits - logits).norm() < 1e-4 * logits.norm()
    assert scaled_routing == routing


def test_a_router_left_unscaled_would_be_noticed(shared_model):
    checkpoint = Source(shared_model("deepseek_v2"))
    _, routing = logits_and_routing(checkpoint, lambda _architecture, _index, weights: weights)
    assert logits_and_routing(checkpoint, lambda *block: randomly_scaled(*block, without_bystanders=True))[1] != routing


@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_readers_are_scaled_by_what_the_stored_norm_really_divides_by(offset, dtype):
    gain = torch.tensor([0.0, 1.0, 0.3, -2.0, 3e4, 1e-4])
    weights = {"norm.weight": (gain - offset).to(dtype), "reader.weight": torch.ones(1, 6)}
    scaled = ScaledBlock(weights, dtype)
    scaled.fold(Input(("reader",), Fold("norm", offset=offset)), torch.tensor([3.0, -1.37, -60.0, 0.11, 1 / 64, 64.0]))
    product = (scaled.plain()["norm.weight"].float() + offset) * scaled.column_scales("reader")
    torch.testing.assert_close(product, weights["norm.weight"].float() + offset, rtol=1e-6, atol=0)

"""What rounding the embedding costs, where a derived family's first block is given ids and not states."""

import pytest
import torch
from gguf_models import gguf_model
from transformers import AutoModelForCausalLM

from bitlathe.core.checkpoint.sources.source import Source
from bitlathe.core.network.networks import network_for
from bitlathe.core.network.sample import Sample
from bitlathe.core.network.states import embedded
from bitlathe.core.run.block.backward import Backward
from bitlathe.core.run.stages.table_estimate import _lookup_costs, embedding_costs


@pytest.mark.slow
def test_the_gradient_reaches_a_derived_familys_embedding(tmp_path):
    folder, samples = gguf_model("olmo2", tmp_path / "model"), [Sample([*range(5, 25)])]
    source = Source(folder)
    network = network_for(source, torch.device("cpu"), torch.float32, 20)
    states = embedded(tmp_path / "in", network, source, samples)
    given, found, gradient = (
        states.following(tmp_path / "given"),
        states.following(tmp_path / "found"),
        torch.zeros(20, states.width),
    )
    at_output = network.hidden_states(gradient).normal_(generator=torch.Generator().manual_seed(0))
    given.write([gradient])
    found.write(Backward(network, 0, network.load_block(0, source)).run(states, given, 20))
    costs = _lookup_costs(source, network, embedding_costs(network, [found], samples))

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model(torch.tensor([samples[0].ids]), output_hidden_states=True).hidden_states[1].backward(at_output[None])
    squares = model.get_input_embeddings().weight.grad.square()
    assert (costs.rows.sum() * costs.columns).tolist() == pytest.approx((squares.sum(0) / 20).tolist(), rel=1e-3)

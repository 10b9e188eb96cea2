"""The codebook types, in llama.cpp's own kernels."""

import gguf
import numpy as np
import pytest
import torch
from gguf_models import gguf_model
from llama_cpp import log_probabilities
from runs import of_type, run_small
from streamed import streamed_logits

from bitlathe.core.checkpoint.files.gguf_files import find_gguf
from bitlathe.core.checkpoint.gguf.reader import GgufFile
from bitlathe.core.evaluation.generation_model import Decoder
from bitlathe.core.formats.gguf.mixes import MIXES

IDS = torch.randint(3, 380, (1, 48), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("quant", "name", "method"),
    [
        ("IQ3_M", "llama", "rtn"),
        ("IQ3_XXS", "llama", "awq"),
        ("IQ2_M", "granite-moe", "awq+gptq"),
        ("IQ2_XS", "deepseek-v2", "gptq"),
        ("IQ2_XXS", "llama", "best"),
    ],
)
def test_llama_cpp_computes_what_we_score_and_generate_with(tmp_path, quant, name, method):
    events = run_small(gguf_model(name, tmp_path / "model"), tmp_path / "out", quant=quant, method=method, samples=32)
    file = find_gguf(tmp_path / "out")
    assert MIXES[quant].base in {each.tensor_type.name for each in gguf.GGUFReader(file).tensors}
    layers = [each for each in of_type(events, "layer") if each.block_type == MIXES[quant].base]
    assert method == "rtn" or sum(each.error for each in layers) < 0.95 * sum(each.rtn_error for each in layers)

    theirs, ours = log_probabilities(file, IDS[0]), streamed_logits(GgufFile(file), IDS)[0].double().numpy()
    # Its kernels round the activations to 8 bits, which may flip a router.
    assert np.median((theirs - ours).std(1) / ours.std(1)) < 0.03
    packed = Decoder(GgufFile(file), torch.device("cpu"), torch.float32).next_logits(IDS[0].tolist(), {})
    assert (packed.double().numpy() - ours[-1]).std() < 0.01 * ours[-1].std()

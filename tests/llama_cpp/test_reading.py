"""Reading the files of llama-quantize and llama-gguf-split."""

import pytest
import torch
from llama_cpp import log_probabilities, run
from runs import run_small

from bitlathe.core.checkpoint.files.gguf_files import find_gguf
from bitlathe.core.checkpoint.gguf.reader import GgufFile
from bitlathe.core.errors import Refused
from bitlathe.core.evaluation.generation_model import Decoder

IDS = list(range(5, 45))


@pytest.fixture(scope="module")
def unquantized(shared_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reading") / "export"
    run_small(shared_model("granitemoe"), folder, format="gguf", quant="BF16", method="rtn")
    return find_gguf(folder)


def all_tensors(weights):
    model = weights.architecture
    blocks = [tensor for index in range(len(model.blocks)) for tensor in weights.block(index).values()]
    return [tensor.float() for tensor in (*map(weights.tensor, model.outer_shapes()), *blocks)]


# The last two have types that only the `gguf` package decodes.
@pytest.mark.parametrize("quant", ["Q2_K", "Q5_K_M", "IQ4_XS", "IQ3_S", "TQ1_0", "MXFP4_MOE"])
def test_its_weights_are_those_that_ggml_decodes(unquantized, tmp_path, quant):
    small, decoded = tmp_path / "small.gguf", tmp_path / "decoded.gguf"
    run("llama-quantize", unquantized, small, quant, 1)
    run("llama-quantize", "--allow-requantize", small, decoded, "F32", 1)
    weights = GgufFile(small)
    assert quant.removesuffix("_M").removesuffix("_MOE") in {each.type.name for each in weights.header.tensors.values()}
    torch.testing.assert_close(all_tensors(weights), all_tensors(GgufFile(decoded)), atol=1e-6, rtol=1e-6)
    ours = Decoder(weights, torch.device("cpu"), torch.float32).next_logits(IDS, {}).log_softmax(-1)
    torch.testing.assert_close(ours.double(), torch.tensor(log_probabilities(decoded, IDS)[-1]), atol=5e-3, rtol=0)


def test_a_split_file_opens_by_any_part(unquantized, tmp_path):
    run("llama-gguf-split", "--split-max-tensors", 9, unquantized, tmp_path / "a")
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for name in (tmp_path, parts[1]):
        torch.testing.assert_close(all_tensors(GgufFile(name)), all_tensors(GgufFile(unquantized)), atol=0, rtol=0)
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(Refused, match="is not part 3"):
        GgufFile(tmp_path)
    parts[2].unlink()
    with pytest.raises(Refused, match=r"00003-of-00003\.gguf is missing"):
        GgufFile(tmp_path)

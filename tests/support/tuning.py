"""Runs that are tuned on little text, with a fault that tuning can mend."""

from dataclasses import replace

from bitlathe.core.exports.writer import write_block

TUNED = {"method": "best", "tune": "always", "samples": 8, "seq_len": 64}
NARROW = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
SHRUNK = 0.875


def tune_on_little(patch):
    patch.setattr("bitlathe.core.planning.tuning.TOKENS", 1152)
    for module in ("planning.tuning", "run.tuning.reasons"):
        patch.setattr(f"bitlathe.core.{module}.FEWEST_TOKENS", 256)


def plant_fault(patch):
    """Every block's first norm comes out of the solve too large, and its o_proj too small."""

    def shrunk(weight):
        if not weight.tensors[1].is_floating_point() or weight.scales.itemsize == 1:
            return weight
        return replace(weight, scales=(weight.scales * SHRUNK).bfloat16().to(weight.scales.dtype))

    def write(folder, plan, index, plain, quantized, device):
        plain = plain | {"input_layernorm.weight": plain["input_layernorm.weight"] / SHRUNK}
        quantized = {name: shrunk(each) if name.endswith("o_proj") else each for name, each in quantized.items()}
        return write_block(folder, plan, index, plain, quantized, device)

    patch.setattr("bitlathe.core.run.stages.quantize.write_block", write)

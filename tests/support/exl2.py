"""EXL2 written and read straight from the description of its layout, sharing no code with bitlathe's."""

import shutil

import torch
from foreign import edit_config, edit_tensors


def encode_slowly(weight, groups):
    """Plain rounding, with the columns shuffled. `groups` holds (bits, length)."""
    torch.manual_seed(0)
    weight = torch.nn.functional.pad(weight.float(), (0, 0, 0, -len(weight) % 32))
    order = torch.randperm(weight.shape[1])
    words, nibbles, peaks, table = [], [], [], []
    for (bits, _), group in zip(groups, weight[:, order].split([length for _, length in groups], 1), strict=True):
        wanted = group.abs().amax(1) / (2 ** (bits - 1) - 1)
        peaks.append(wanted.max().half())
        roots = (16 * (wanted / wanted.max()).sqrt()).ceil().clamp(1, 16)
        scales = (roots.square().half() * (peaks[-1] / 256)).float()
        codes = ((group / scales[:, None]).round() + 2 ** (bits - 1)).clamp(0, 2**bits - 1)
        table += [bits, sum(map(len, words))]
        words.append(_words(codes, bits).T)
        nibbles.append(_words(roots[None] - 1, 4))
    return {
        "q_weight": torch.cat(words).contiguous(),
        "q_scale": torch.cat(nibbles),
        "q_scale_max": torch.stack(peaks),
        "q_groups": torch.tensor(table, dtype=torch.int16),
        "q_invperm": order.argsort().int(),
    }


def decode_slowly(packed):
    """float32 [padded rows, columns]."""
    table, words, stored = packed["q_groups"].tolist(), packed["q_weight"], []
    ends = [*table[3::2], len(words)]
    for group, (bits, start, end) in enumerate(zip(table[::2], table[1::2], ends, strict=True)):
        roots = _codes(packed["q_scale"][group, None], 4)[0] + 1
        scales = roots.square().half() * (packed["q_scale_max"][group] / 256)
        stored.append((_codes(words[start:end].T, bits) - 2 ** (bits - 1)) * scales.float()[:, None])
    return torch.cat(stored, 1)[:, packed["q_invperm"].long()]


def _words(codes, bits):
    """Each row of codes as one little-endian number."""
    numbers = (sum(code << bits * place for place, code in enumerate(row)) for row in codes.long().tolist())
    data = b"".join(number.to_bytes(codes.shape[1] * bits // 8, "little") for number in numbers)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(codes), -1)


def _codes(words, bits):
    numbers = (int.from_bytes(row.contiguous().numpy().tobytes(), "little") for row in words)
    places = range(0, 32 * words.shape[1], bits)
    return torch.tensor([[number >> place & (1 << bits) - 1 for place in places] for number in numbers])


def foreign_exl2(source, folder):
    """A tiny dense model as ExLlamaV2's converter lays it out. Returns the values, by the source's tensor names."""
    values = {}

    def quantize(tensors):
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].clone())
        for name in [name for name in tensors if name.endswith(("_proj.weight", "lm_head.weight"))]:
            weight, module, parts = tensors.pop(name), name.removesuffix(".weight"), []
            kv = (len(weight) - weight.shape[1]) // 2
            pieces = {
                "qkv": (("q", "k", "v"), [weight.shape[1], kv, kv]),
                "gate_up": (("gate", "up"), len(weight) // 2),
            }
            fused = next((each for each in pieces if each in module), "")
            names, rows = pieces.get(fused, ([""], len(weight)))
            groups = [(8, 32), (6, 64)] + [(5, 128)] * (weight.shape[1] // 128 - 1) + [(4, 32)]
            for piece, part in zip(names, weight.split(rows), strict=True):
                packed = encode_slowly(part, groups)
                tensors |= {f"{module.replace(fused, piece)}.{suffix}": each for suffix, each in packed.items()}
                parts.append(decode_slowly(packed)[: len(part)])
            values[name] = torch.cat(parts)

    shutil.copytree(source, folder)
    edit_tensors(folder / "model.safetensors", quantize)
    edit_config(folder, quantization_config={"quant_method": "exl2", "version": "0.3.2", "bits": 5.5, "head_bits": 6})
    return values

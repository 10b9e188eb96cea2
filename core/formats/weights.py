"""A quantized linear in memory, between the solver and a format's packing."""

from dataclasses import dataclass

from torch import Tensor

FP8_BLOCK = 128


@dataclass(frozen=True)
class IntWeight:
    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # float32 [rows, groups]; the solver's are exact in both float16 and the serving dtype
    zeros: Tensor  # uint8 [rows, groups]
    bits: int

    def dequantize(self) -> Tensor:
        """float32 [rows, columns]."""
        grouped = self.codes.unflatten(-1, (self.scales.shape[-1], -1)).float()
        return grouped.sub_(self.zeros[..., None]).mul_(self.scales[..., None]).flatten(-2)


@dataclass(frozen=True)
class Fp8Weight:
    values: Tensor  # float8_e4m3fn [rows, columns]
    scales: Tensor  # float32: one element, [rows, 1], or one for each block of 128 x 128 (the last may be ragged)
    input_scale: Tensor | None = None

    def dequantize(self) -> Tensor:
        """float32 [rows, columns]."""
        rows, columns = self.values.shape
        scales = self.scales.float()
        if scales.numel() > 1 and scales.shape != (rows, 1):
            scales = scales.repeat_interleave(FP8_BLOCK, 0)[:rows].repeat_interleave(FP8_BLOCK, 1)[:, :columns]
        return self.values.float() * scales


QuantizedWeight = IntWeight | Fp8Weight

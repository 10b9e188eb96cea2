"""The values of `--quant`: llama-quantize's names for its mixes of types."""

from dataclasses import dataclass

DEFAULT_MIX = "Q4_K_M"


@dataclass(frozen=True)
class Mix:
    name: str
    file_type: int  # general.file_type, which is only a label
    base: str | None  # the type of most tensors; None: 16 bit


MIXES = {
    each.name: each
    for each in (
        Mix("BF16", 32, None),
        Mix("Q8_0", 7, "Q8_0"),
        Mix("Q6_K", 18, "Q6_K"),
        Mix("Q5_K_M", 17, "Q5_K"),
        Mix("Q5_K_S", 16, "Q5_K"),
        Mix("Q4_K_M", 15, "Q4_K"),
        Mix("Q4_K_S", 14, "Q4_K"),
        Mix("Q4_0", 2, "Q4_0"),
        Mix("IQ4_NL", 25, "IQ4_NL"),
        Mix("IQ4_XS", 30, "IQ4_XS"),
        Mix("Q3_K_L", 13, "Q3_K"),
        Mix("Q3_K_M", 12, "Q3_K"),
        Mix("IQ3_M", 27, "IQ3_S"),
        Mix("Q3_K_S", 11, "Q3_K"),
        Mix("IQ3_XXS", 23, "IQ3_XXS"),
        Mix("Q2_K", 10, "Q2_K"),
        Mix("IQ2_M", 29, "IQ2_S"),
        Mix("IQ2_XS", 20, "IQ2_XS"),
        Mix("IQ2_XXS", 19, "IQ2_XXS"),
    )
}

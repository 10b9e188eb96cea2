"""ggml's block types. A block is consecutive columns of one row; the groups within it each have a scale."""

from dataclasses import dataclass

from bitlathe.core.formats.numbers import Numbers

SUPER_BLOCK = 256  # columns in a block whose groups' scales are themselves quantized


@dataclass(frozen=True)
class Codebook:
    """Neighbouring weights are a row of a table, each with its sign, times their group's step."""

    width: int  # weights in a codeword
    divisor: int  # a step is an odd multiple of the block's unit, over this
    even: bool = False  # each 8 weights have an even number of minus signs, as only 7 signs are stored


@dataclass(frozen=True)
class BlockType:
    name: str
    id: int  # ggml's number for it, which a file stores
    block: int  # columns
    group: int
    nbytes: int  # of one block
    bits: int  # of one code; in a codebook, about that many for each weight
    error: float  # the mean square that ggml's encoder leaves on unit Gaussian weights
    symmetric: bool = True  # False: each group also has a minimum
    fallback: str = ""  # what llama-quantize gives a row that is no multiple of the block
    codebook: Codebook | None = None

    @property
    def numbers(self) -> Numbers:
        return Numbers(self.bits, self.group, self.symmetric, block_type=self.name)

    @property
    def bits_per_weight(self) -> float:
        """Scales included."""
        return 8 * self.nbytes / self.block

    def row_bytes(self, columns: int) -> int:
        return columns // self.block * self.nbytes

    def for_row(self, columns: int) -> "BlockType | None":
        """This type, or the one that stands in for it in rows of this length. None is 16 bit."""
        if columns % self.block == 0:
            return self
        return TYPES[self.fallback].for_row(columns) if self.fallback else None


def _of_codewords(name: str, id_: int, group: int, nbytes: int, error: float, codebook: Codebook) -> BlockType:
    bits = 8 * nbytes // SUPER_BLOCK
    return BlockType(name, id_, SUPER_BLOCK, group, nbytes, bits, error, fallback="IQ4_NL", codebook=codebook)


TYPES = {
    each.name: each
    for each in (
        _of_codewords("IQ2_XXS", 16, 32, 66, 0.1186, Codebook(8, 8, even=True)),
        _of_codewords("IQ2_XS", 17, 16, 74, 0.0905, Codebook(8, 8, even=True)),
        _of_codewords("IQ2_S", 22, 16, 82, 0.0622, Codebook(8, 8)),
        BlockType("Q2_K", 10, SUPER_BLOCK, 16, 84, 2, 0.072, symmetric=False, fallback="Q4_0"),
        _of_codewords("IQ3_XXS", 18, 32, 98, 0.0331, Codebook(4, 4, even=True)),
        _of_codewords("IQ3_S", 21, 32, 110, 0.0188, Codebook(4, 1)),
        BlockType("Q3_K", 11, SUPER_BLOCK, 16, 110, 3, 0.021, fallback="Q4_0"),
        BlockType("IQ4_XS", 23, SUPER_BLOCK, 32, 136, 4, 0.0058, fallback="IQ4_NL"),
        BlockType("Q4_0", 2, 32, 32, 18, 4, 0.0067),
        BlockType("IQ4_NL", 20, 32, 32, 18, 4, 0.0057),
        BlockType("Q4_K", 12, SUPER_BLOCK, 32, 144, 4, 0.005, symmetric=False, fallback="Q5_0"),
        BlockType("Q4_1", 3, 32, 32, 20, 4, 0.0049, symmetric=False),
        BlockType("Q5_0", 6, 32, 32, 22, 5, 0.0016),
        BlockType("Q5_K", 13, SUPER_BLOCK, 32, 176, 5, 0.0013, symmetric=False, fallback="Q5_1"),
        BlockType("Q5_1", 7, 32, 32, 24, 5, 0.0012, symmetric=False),
        BlockType("Q6_K", 14, SUPER_BLOCK, 16, 210, 6, 0.0003, fallback="Q8_0"),
        BlockType("Q8_0", 8, 32, 32, 34, 8, 0.00003),
    )
}  # the smallest first

"""Compile each Triton kernel for SM 80, SM 90 and gfx90a with no GPU, and print one JSON line for each variant.

The kernels' own launchers are called, so that Triton specialises them on their arguments as it would on a device.
"""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget

from bitlathe.core.system.kernel_checks import QUANTIZING, SERVING
from bitlathe.kernels import examples
from bitlathe.kernels.codeword_examples import rounding_groups
from bitlathe.kernels.rounding import Levels

# A size or stride of 1 becomes a constant in the kernel, which the interpreter does not imitate.
MORE = {
    "score_grids": [
        examples.scoring(1, 1, 1, 32, 4, torch.float32),
        examples.on_levels(examples.scoring(1, 2, 3, 32, 8, torch.bfloat16), examples.UNEVEN),
    ],
    "sweep": [examples.sweeping(1, 1, 1, 4)],
    "round_groups": [rounding_groups(1, 16, 1, 1024, 8, False)],
    "pack_words": [examples.packing(1, 16, 2, 1)],
    "int4_matmul": [examples.multiplying(1, 1, 2, 2, torch.float16)],
}


class PretendedGpu:
    """All that Triton asks of a driver before a launch."""

    def __init__(self, sm):
        self.sm = sm

    def get_current_target(self):
        return GPUTarget("hip", self.sm, 64) if torch.version.hip else GPUTarget("cuda", self.sm, 32)

    def get_current_device(self):
        return self.sm

    def get_current_stream(self, device):
        return 0


def main():
    built = []

    def compile_only(kernel, grid):
        return lambda *args, **kwargs: built.append(kernel.run(*args, grid=grid, warmup=True, **kwargs))

    triton.JITFunction.__getitem__ = compile_only
    for sm in 80, 90, "gfx90a":
        torch.version.hip = "7.0" if sm == "gfx90a" else None
        triton.runtime.driver.set_active(PretendedGpu(sm))
        for twin in QUANTIZING + SERVING:
            for arguments in [*twin.examples(), *MORE[twin.name]]:
                twin.triton(*arguments)
                binary = built.pop()
                text, code = (
                    binary.asm[key] for key in (("amdgcn", "hsaco") if torch.version.hip else ("ptx", "cubin"))
                )
                sizes = {"code_bytes": len(code), "shared_bytes": binary.metadata.shared}
                levels = next((each for each in arguments if isinstance(each, Levels)), None)
                grid = "floats" if any(each is None for each in arguments[2:5]) else "whole"
                grid = grid if levels is None else "table" if levels.table else "whole"
                print(json.dumps({"kernel": twin.name, "sm": sm, "ptx": text, "grid": grid} | sizes), flush=True)


if __name__ == "__main__":
    main()

"""The methods, as the steps that each takes. This file needs no torch."""

from dataclasses import dataclass

# A refit adds samples, or it would suit its own text alone: starter text to the user's, and else random tokens.
GENERAL_SHARE = 3 / 4  # of the calibration tokens
GENERAL_WEIGHT = 1 / 2  # of a token of the user's
SAMPLES_FOR_A_MADE_UP = 8


@dataclass(frozen=True)
class Method:
    name: str
    title: str
    scales: bool = False  # AWQ's channel scales
    compensates: bool = False  # GPTQ's error feedback
    refits: bool = False  # a backward pass, then a fit to the quantized model's own inputs
    stages: int = 8  # of a solve with G. Rows within one cannot make up for one another
    rotation_steps: int = 0  # in which each head's values learn their rotation

    @property
    def needs_data(self) -> bool:
        return self.scales or self.compensates


METHODS = {
    method.name: method
    for method in (
        Method("rtn", "Plain rounding"),
        Method("awq", "AWQ", scales=True),
        Method("gptq", "GPTQ", compensates=True),
        Method("awq+gptq", "AWQ + GPTQ", scales=True, compensates=True, rotation_steps=12),
        Method("best", "Best", scales=True, compensates=True, refits=True, stages=16, rotation_steps=96),
    )
}

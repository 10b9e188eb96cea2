"""A matrix whose inputs are not measured, such as an untied embedding."""

import torch

from bitlathe.core.formats.gguf import scheme_for
from bitlathe.core.methods.quantizers import gguf
from bitlathe.core.run.block.stored_forms import rounded_alone


def test_a_table_of_more_rows_than_a_cpu_solves_at_once_gets_the_same_bytes(monkeypatch):
    table = torch.randn(24, 256, generator=torch.Generator().manual_seed(0))
    whole = rounded_alone(scheme_for("Q4_K"), "table.weight", table, torch.device("cpu"))
    monkeypatch.setattr(gguf, "CPU_WEIGHTS", 10 * 256)
    banded = rounded_alone(scheme_for("Q4_K"), "table.weight", table, torch.device("cpu"))
    assert torch.equal(banded["table.blocks"], whole["table.blocks"])

"""Budgets, their spending, and the file of measurements. No weights are needed."""

import json
import random
import re
from itertools import product
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tiny import tiny_config

from bitlathe.core.errors import Refused
from bitlathe.core.families.describe import describe
from bitlathe.core.formats.exl2.layout import WIDTHS, bytes_for_a_bit, tensor_bytes
from bitlathe.core.planning.allocation import allocate
from bitlathe.core.planning.measurements import KlEstimate, Measurements, read_measurements
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.planning.sizes import fitting_sizes
from bitlathe.core.planning.type_choice import allocate_types
from bitlathe.core.project.file import Project, load_project, save_project
from bitlathe.core.settings import Job, Target

SAMPLE = Path(__file__).parents[2] / "samples" / "measurements-1.json"
O_PROJ = (1, "self_attn.o_proj")


def planned(family="llama", config=None, **target):
    return make_plan(describe(tiny_config(family, **config or {})), Target.checked(**target))


def made_up(plan, seed=0, worst=None):
    draw = random.Random(seed)

    def damage(place, groups):
        level, shares = 1e5 if place == worst else 10 ** draw.uniform(-1, 1), [draw.random() for _ in range(groups)]
        return KlEstimate(kl=[level / 4**bits for bits in WIDTHS], shares=sorted(s / sum(shares) for s in shares)[::-1])

    blocks = enumerate(plan.source.blocks)
    found = [{each.name: damage((i, each.name), each.columns // 32) for each in block.linears} for i, block in blocks]
    return Measurements(model={}, calibration="", blocks=found)


def predicted(plan, measurements):
    total = 0
    for block, linear in plan.architecture.linears:
        damage = measurements.blocks[block][linear.name]
        levels = map(damage.at, plan.scheme_of(block, linear).weights.widths(linear.columns))
        total += sum(kl * share for kl, share in zip(levels, damage.shares, strict=True))
    return total


@given(st.sampled_from(["llama", "phi3", "mixtral"]), st.floats(2.55, 8), st.integers(0, 9))
@example("mixtral", 7.236328125, 0)
def test_the_allocation_keeps_the_budget_and_beats_an_even_one(family, bits, seed):
    even = planned(family, format="exl2", bits=bits)
    measurements, linears = made_up(even, seed), even.architecture.linears
    mixed, _ = allocate(even, measurements)
    budget = bits * sum(linear.parameters for _, linear in linears) / 8
    dearest_step = 2 * max(bytes_for_a_bit(linear) for _, linear in linears)  # one group, from 6 bits to 8
    for plan in (even, mixed):
        stored = sum(tensor_bytes(each, dict(plan.scheme_of(i, each).weights.mix)) for i, each in linears)
        assert budget - dearest_step <= stored <= budget
        budget = stored  # the allocator spends what the even plan has
        for block, linear in linears:
            counts = dict(plan.scheme_of(block, linear).weights.mix).values()
            assert min(counts) > 0 and 32 * sum(counts) == linear.columns
    assert predicted(mixed, measurements) < predicted(even, measurements)


def test_the_most_damaged_linear_gets_the_most_bits():
    plan = planned(format="exl2", bits=3)
    schemes = allocate(plan, made_up(plan, worst=O_PROJ))[0].schemes
    assert [place for place, scheme in schemes.items() if 8 in dict(scheme.weights.mix)] == [O_PROJ]


@pytest.mark.parametrize(("form", "engine"), [("awq", None), ("gptq", "vllm-0.10"), ("fp8", None), ("gptq", None)])
def test_room_in_a_vllm_format_goes_to_the_most_damaged_unit(form, engine):
    least = fitting_sizes(planned(format=form, engine=engine)).start
    plan = planned(format=form, engine=engine, size=f"{(least + (40_000 if form == 'gptq' else 100_000)) / 1000}kB")
    chosen, _ = allocate(plan, made_up(plan, worst=O_PROJ))
    assert O_PROJ in (chosen.eight_bit if form == "gptq" else chosen.kept)
    assert chosen.size_bytes <= plan.target.size_bytes


@given(st.floats(0, 0.99), st.sampled_from([*product(["gptq", "compressed-tensors"], ["vllm-0.35", "vllm-0.10"])]))
def test_whatever_is_widened_still_loads(share, choice):
    settings = {"format": choice[0], "engine": choice[1], "tp": 2}
    sizes = fitting_sizes(planned("deepseek_v2", **settings))
    plan = planned("deepseek_v2", size=f"{sizes[int(share * len(sizes))] / 1000}kB", **settings)
    chosen, _ = allocate(plan, made_up(plan))
    assert all(verdict.speed != "fails" for verdict in chosen.verdicts) and chosen.size_bytes <= plan.size_bytes
    if choice != ("compressed-tensors", "vllm-0.35"):
        assert not any(unit.endswith(".experts") for _, unit in chosen.eight_bit)


@given(st.floats(0, 0.99), st.sampled_from(["gptq", "compressed-tensors", "nvfp4"]), st.integers(0, 2))
def test_blocks_that_are_written_change_nothing_in_the_allocation(share, form, blocks):
    sizes = fitting_sizes(planned("deepseek_v2", format=form))
    plan = planned("deepseek_v2", format=form, size=f"{sizes[int(share * len(sizes))] / 1000}kB")
    whole, _ = allocate(plan, made_up(plan))
    bits = {place: scheme.weights.bits for place, scheme in whole.schemes.items()}
    written = {(i, each.unit): bits.get((i, each.name), 16) for i, each in plan.architecture.linears if i < blocks}
    assert allocate(plan, made_up(plan), written)[0].schemes == whole.schemes


@pytest.mark.parametrize(
    ("family", "target", "words"),
    [
        ("llama", {"engine": "vllm-0.35"}, "vLLM 0.35 cannot load exl2.*--format gptq"),
        ("deepseek_v2", {}, "ExLlamaV2 cannot serve DeepSeek.*--format gptq --engine vllm-0.35"),
        ("granitemoe", {}, "cannot serve Granite"),
        ("gemma3_text", {}, "cannot serve Gemma 3"),
        ("llama", {"format": "awq", "engine": "exllamav2"}, "only exl2.*--format exl2"),
        ("llama", {"tp": 2}, "--tp 1"),
        ("llama", {"skip": ["down_proj"]}, "all of a block's mlp.*--skip layers.0.mlp"),
    ],
)
def test_what_cannot_load_says_what_can(family, target, words):
    plan = planned(family, **{"format": "exl2"} | target)
    assert not plan.loads and re.search(words, f"{plan.findings[0].message} {plan.findings[0].advice}")


def test_a_width_off_the_groups_is_padded():
    assert planned(config={"intermediate_size": 500}, format="exl2").config_changes == {"intermediate_size": 512}


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ({"format": "exl2", "bits": 2.4}, "between 2.5 and 8"),
        ({"format": "exl2", "bits": float("nan")}, "between 2.5 and 8"),
        ({"format": "exl2", "bits": 4, "size": "1MB"}, "only one"),
        ({"format": "exl2", "size": "10kB"}, "too small"),
        ({"format": "exl2", "head_bits": 7}, "head_bits cannot be 7"),
        ({"head_bits": 6}, "head stays in 16 bit"),
        ({"size": "10kB"}, "too small.*exl2"),
        ({"size": "1GB"}, "nothing to quantize"),
        ({"size": "2MB", "engine": "vllm-0.5"}, "differ in precision"),
        ({"size": "2MB", "engine": "autoawq"}, "differ in precision"),
        *(({"size": size}, "with a unit") for size in ("12", "0GB", "-1GB", "1,5GB", "GB", "")),
    ],
)
def test_nonsense_is_refused(target, words):
    with pytest.raises(Refused, match=words):
        planned(**target)


def test_sizes_are_read_as_people_write_them():
    sizes = [Target(size=size).size_bytes for size in ("12GB", " 12 gb", "12G", "1.5GiB", "800MB")]
    assert sizes == [12 * 10**9] * 3 + [3 << 29, 8 * 10**8]


def test_a_project_keeps_the_settings(tmp_path):
    job = Job(model="a/b", output=tmp_path / "out", format="exl2", size="9GB", head_bits=8, measurements=tmp_path / "m")
    for each in (job, job.model_copy(update={"measurements": None, "size": None})):
        save_project(Project(each), tmp_path / "p.bitlathe")
        assert load_project(tmp_path / "p.bitlathe").job == each


def test_version_1_is_read():
    plan = planned(format="exl2", bits=4)
    measurements = read_measurements(SAMPLE)
    assert measurements.covers(plan.source)
    assert predicted(allocate(plan, measurements)[0], measurements) < predicted(plan, measurements)


def test_version_1_is_written_as_it_was():
    assert read_measurements(SAMPLE).as_json() == SAMPLE.read_text().strip()


def test_version_2_is_read():
    plan = planned(format="gguf", size="800kB")
    measurements = read_measurements(SAMPLE.with_name("measurements-2.json"))
    assert measurements.covers(plan.source) and measurements.has_types(plan.tensor_types.names)
    completed = measurements.in_all(plan.tensor_types)  # it is older than the codebook types
    assert allocate_types(plan, completed, plan.header_bytes, {})[0].types != plan.types
    before, after = (each.blocks[0]["mlp.down_proj"].types for each in (measurements, completed))
    assert before.items() < after.items() and after["IQ2_XXS"] > after["IQ2_XS"] > after["IQ3_XXS"] > after["IQ4_XS"]
    assert not read_measurements(SAMPLE).has_types(plan.tensor_types.names)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 3}, "newer bitlathe"),
        ({"version": None}, "does not hold"),
        ({"blocks": [{"a": {"kl": [1], "shares": [1]}}]}, "blocks.0.a.kl"),
        ({"blocks": [{"a": {"kl": [1] * 6, "shares": [float("nan")]}}]}, "blocks.0.a.shares"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, change, words):
    (path := tmp_path / "m.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(Refused, match=words):
        read_measurements(path)

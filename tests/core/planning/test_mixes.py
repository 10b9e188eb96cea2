"""The even spread, and measurements that are corrected by the layers' shares of the KL."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import tiny_config

from bitlathe.core.families.describe import describe
from bitlathe.core.planning.allocation import allocate
from bitlathe.core.planning.mixes import LEAST_FACTOR, MOST_FACTOR, Comparison, Share, all_alike, among_neighbours
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.planning.type_choice import allocate_types
from bitlathe.core.settings import Target

O_PROJ = "self_attn.o_proj"


def evenly(blocks, **target):
    plan = make_plan(describe(tiny_config("llama", num_hidden_layers=blocks)), Target.checked(**target))
    if plan.recipe.format.tensor_types:
        return allocate_types(plan, all_alike(plan), plan.header_bytes, {})[0]
    return allocate(plan, all_alike(plan))[0]


PLAN = evenly(4, format="exl2", bits=4.25)
ALIKE = all_alike(PLAN)


def factors(share_of):
    """`share_of` gives a linear's share and its deviation, as multiples of what its size predicts."""
    shares = {index: {} for index in range(4)}
    for index, linear in PLAN.architecture.linears:
        kl, deviation = share_of(index, linear.name)
        shares[index][linear.name] = Share(kl * linear.parameters, (deviation * linear.parameters) ** 2)
    corrected = among_neighbours(ALIKE, PLAN, shares)
    return {
        (i, name): each.at(4) / ALIKE.blocks[i][name].at(4)
        for i in range(4)
        for name, each in corrected.blocks[i].items()
    }


@pytest.mark.parametrize("bits", [2.5, 3.3, 4.25, 7])
def test_in_exl2_every_linear_gets_the_same_two_widths(bits):
    plan = evenly(4, format="exl2", bits=bits)
    widths = [plan.scheme_of(index, each).weights.widths(each.columns) for index, each in plan.architecture.linears]
    means = [sum(each) / len(each) for each in widths]
    assert len({width for each in widths for width in each}) <= 2 and max(means) - min(means) <= 0.25


@pytest.mark.parametrize("target", [{"format": "gptq", "size": "7.5MB"}, {"format": "gguf", "size": "6.3MB"}])
def test_wider_choices_are_dealt_out_along_the_model(target):
    plan = evenly(16, **target)
    quarters = [0] * 4
    for index, linear in plan.architecture.linears:
        quarters[index // 4] += plan.bits_of(index, linear) * linear.parameters
    assert len({plan.bits_of(*each) for each in plan.architecture.linears}) > 1
    assert (
        max(quarters) < 1.15 * min(quarters)
        and 0.97 * plan.target.size_bytes < plan.size_bytes <= plan.target.size_bytes
    )


def test_a_share_is_believed_as_far_as_its_variance_allows():
    sure, unsure = (factors(lambda *place, d=d: (2, d) if place == (1, O_PROJ) else (1, 0.01)) for d in (0.01, 30))
    assert sure[1, O_PROJ] / sure[0, O_PROJ] == pytest.approx(2, rel=0.15)
    assert unsure[1, O_PROJ] / unsure[0, O_PROJ] == pytest.approx(1, rel=0.15)


def test_a_linear_whose_share_is_unsure_follows_its_kind():
    found = factors(lambda index, name: (1, 30) if index == 1 else (2 if name == O_PROJ else 1, 0.01))
    assert found[1, O_PROJ] > 1.6 * found[1, "mlp.up_proj"]


@given(st.lists(st.tuples(st.floats(-1e6, 1e6, width=32), st.floats(0, 1e6, width=32)), min_size=5, max_size=5))
def test_any_shares_give_bounded_factors(drawn):
    found = factors(lambda index, name: drawn[(index + len(name)) % 5])
    assert all(0.99 * LEAST_FACTOR < each < 1.01 * MOST_FACTOR for each in found.values())


def test_with_nothing_compared_the_measurements_decide():
    assert Comparison().best == "alone" and not Comparison().describe()
    assert Comparison(kl={"alone": 2, "even": 1}).best == "even"

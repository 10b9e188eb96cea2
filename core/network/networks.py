"""The network that suits a model."""

from typing import Any

import torch

from bitlathe.core.families.derived.meta_model import meta_model, read_config
from bitlathe.core.network.direct_network import DirectNetwork
from bitlathe.core.network.network import Network
from bitlathe.core.network.picture_network import PictureNetwork
from bitlathe.core.network.replay_network import Layout, ReplayNetwork
from bitlathe.core.network.weights import Weights


def network_for(
    weights: Weights, device: torch.device, dtype: torch.dtype, longest: int = 0, vision: dict[str, Any] | None = None
) -> Network:
    """`longest` is the most tokens in a sample whose states are to be saved. `vision` is the `vision_document`."""
    architecture = weights.architecture
    if vision:
        return PictureNetwork(weights, device, dtype, longest, vision)
    if architecture.derivation:
        model = meta_model(read_config(architecture.document))
        return ReplayNetwork(weights, device, dtype, longest, model, Layout.derived(architecture.derivation))
    return DirectNetwork(architecture, device, dtype)

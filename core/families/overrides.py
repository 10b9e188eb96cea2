"""All that is written by hand about a derived family."""

from typing import Any

from torch import Tensor, nn

from bitlathe.core.architecture.description import Renames

CLASS_OF = {"kimi_k2": "deepseek_v3"}  # model types that transformers knows by another's class
# From the names under which transformers saves a model to its publisher's, where they differ.
PUBLISHED: dict[str, Renames] = {
    "deepseek_v4": (
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^lm_head\.", "head."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ),
    "hy_v4": (
        (r"\.hc_pre\.(hc_\w+_layer)\.", r".\1.hc_pre."),
        (r"\.hc_pre\.hc_head\.", ".hc_head."),
        (r"(mlp|shared_experts)\.linear_gate\.", r"\1.gate_proj."),
    ),
    "kimi_linear": ((r"\.block_sparse_moe\.(\w+_proj)\.", r".mlp.\1."),),
    "kimi_k25": ((r"^model\.", ""), (r"\.model\.blocks\.", ".model.layers.")),
    "nemotron_h": ((r"^backbone\.embedding\.", "backbone.embeddings."),),
}
# Given no mask, their text attends both ways, so a sample's tokens would see those that they are to predict.
UNMASKED_BOTH_WAYS = {"paligemma"}
# Experts outside transformers' common interface, by their class.
SCALE_THEIR_INPUTS = {"Llama4TextExperts"}


def _llama4_mixture(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The original sends every token to every expert, most of them multiplied by zero."""
    tokens = hidden_states.flatten(0, -2)
    scores, logits = self.router(tokens)
    weights, chosen = scores.topk(self.top_k)
    return self.shared_expert(tokens) + self.experts(tokens, chosen, weights), logits


FORWARDS = {"Llama4TextMoe": _llama4_mixture, "FalconLinear": nn.Linear.forward}  # by class; they compute the same

FLOAT32_STATES = {"glm5_next", "kimi_linear"}  # vLLM keeps their recurrent states so, whatever the config says
EXPANDED_LATENTS = {"minicpm3"}  # vLLM caches each head's key and value, not the latent that they come from

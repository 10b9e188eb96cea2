"""llama-server's requests."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from bitlathe.core.errors import RunFailed
from bitlathe.core.serving.clients.client import FORCE, TOP, Client, Likeliest, Speed, Tokenized, Turns, messages

# It fails a request whose answer is not UTF-8. The log-probabilities that it reports are from before this bias.
ONLY_A_LETTER = {"logit_bias": [["a", 1e9]]}


class LlamaServerClient(Client):
    engine, title = "llama.cpp", "llama.cpp"
    one_token_options = ONLY_A_LETTER | {"cache_prompt": False}
    _writes_text = True
    _cached: Sequence[int] = ()  # the last prompt, and the slot that holds it
    _slot = -1

    @cached_property
    def _properties(self) -> Any:
        return self.connection.ask("/props")

    def version(self) -> str:
        return str(self._properties.get("build_info", ""))

    def context(self) -> int | None:
        return int(self._properties["default_generation_settings"]["n_ctx"]) or None

    def tokenize(self, text: str) -> Tokenized:
        body = {"model": self.model, "content": text, "add_special": True}
        return Tokenized.of(self.connection.ask("/tokenize", body)["tokens"])

    def tokenize_chat(self, turns: Turns) -> Tokenized:
        """It takes one BOS off the template's text, and adds its own as to any text."""
        body = {"model": self.model, "messages": messages(turns)}
        return self.tokenize(self.connection.ask("/apply-template", body)["prompt"])

    def likeliest(self, ids: Sequence[int]) -> Likeliest | None:
        """The cache is used only to extend the last prompt: build 9222 aborts if a recurrent one must step back."""
        body = self._body(ids, 1) | {"n_probs": TOP} | ONLY_A_LETTER
        if self._cached and len(ids) > len(self._cached) and ids[: len(self._cached)] == self._cached:
            body |= {"cache_prompt": True, "id_slot": self._slot}
        reply = self.connection.ask("/completion", body)
        self._cached, self._slot = ids, int(reply.get("id_slot", -1))
        steps = reply.get("completion_probabilities")
        return Likeliest.of((each["id"], each["logprob"]) for each in steps[0]["top_logprobs"]) if steps else None

    def stops_at(self, ids: Sequence[int], token: int) -> bool:
        reply = self.connection.ask("/completion", self._body(ids, 2) | {"logit_bias": [[token, FORCE]]})
        return bool(reply["stop_type"] == "eos")

    def speed(self, ids: Sequence[int], tokens: int) -> Speed:
        """One letter over and over would flatter a mixture of experts, so that is only for a model that fails."""
        try:
            return super().speed(ids, tokens)
        except RunFailed:
            self._writes_text = False
            return super().speed(ids, tokens)

    def counts(self, ids: Sequence[int], tokens: int) -> Iterator[int]:
        body = self._body(ids, tokens) | {"ignore_eos": True}
        for chunk in self.connection.stream("/completion", body if self._writes_text else body | ONLY_A_LETTER):
            yield int(chunk["tokens_predicted"])

    def _body(self, ids: Sequence[int], tokens: int) -> dict[str, Any]:
        sampling = {"n_predict": tokens, "temperature": 0, "repeat_penalty": 1}
        return {"model": self.model, "prompt": [*ids], "cache_prompt": False, **sampling}

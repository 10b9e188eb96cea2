"""A vision tower that an export holds in a file of its own, as the planner sees it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TowerFile:
    data_bytes: int
    header_bytes: int
    parameters: int
    picture_tokens: int  # the most that a server encodes at once
    token_bytes: int  # of activations, for each of those
    shrinks: bool  # a server can be told to scale pictures to fewer tokens

    @property
    def size_bytes(self) -> int:
        return self.header_bytes + self.data_bytes

    def tokens_within(self, context: int) -> int:
        """A picture must leave room for a question and its answer."""
        return min(self.picture_tokens, max(context // 2, 8)) if self.shrinks else self.picture_tokens

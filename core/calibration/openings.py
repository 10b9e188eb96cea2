"""One-token samples, which show a model many more first positions than its calibration samples do."""

from collections import Counter
from collections.abc import Sequence

MOST = 2048
TOKENS_FOR_EACH = 8


def openings(samples: Sequence[Sequence[int]]) -> list[list[int]]:
    """The samples' commonest tokens, each alone. None where all samples begin alike, as with a BOS token.

    All later tokens attend to the first. If an error sends it past the expert that makes it a sink, all of them suffer.
    """
    if len({ids[0] for ids in samples}) == 1:
        return []
    counts = Counter(token for ids in samples for token in ids)
    return [[token] for token, _ in counts.most_common(min(MOST, counts.total() // TOKENS_FOR_EACH))]

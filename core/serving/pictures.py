"""Whether a server sees pictures as we do, by the first token of its answers about them.

Servers resize pictures with other code than transformers, so rounding alone does not say how far they may be. The
yardstick is what the pictures themselves change: our own predictions when each is replaced by plain grey.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from bitlathe.core.calibration.chat_template import Chat
from bitlathe.core.calibration.picture_samples import PictureSampler, Unshowable
from bitlathe.core.calibration.pictures.picture import Picture
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.calibration.tokens import Encoder
from bitlathe.core.checkpoint.base import Checkpoint
from bitlathe.core.errors import Refused
from bitlathe.core.evaluation.seeing import own_sampler
from bitlathe.core.events import Phase
from bitlathe.core.network import sample
from bitlathe.core.network.sample import Sample, run_tower
from bitlathe.core.serving.clients.client import Client
from bitlathe.core.serving.connection import Rejected
from bitlathe.core.serving.distance import Distance
from bitlathe.core.serving.outcome import CheckResult
from bitlathe.core.serving.probes import Probes
from bitlathe.core.serving.reference import Prediction, predict
from bitlathe.core.system.devices import HOST

# The first token of each answer depends on the picture.
QUESTIONS = (
    "What is this? Answer with one word.",
    "What colour is most of it? Answer with one word.",
    "Where was this taken? Answer with one word.",
    "How many things do you see? Answer with a number.",
)
GREY_SHARE = 0.2  # of the distance to a grey picture, which a sound server stays within. See docs/pictures.md
NOT_TAKEN = (
    "Likely cause: the server was started without the model's tower or projector file, "
    "or its context is too short for the picture. Look at its options."
)
OTHER_PICTURE = (
    "Likely cause: the server resizes or tiles pictures otherwise than the model's processor, or it has another "
    "tower. Look at its options for the size of pictures, and at which projector file it loaded."
)


@dataclass(frozen=True)
class _Grey:
    size: tuple[int, int]

    @property
    def digest(self) -> str:
        return f"grey-{self.size}"

    def open(self) -> Image.Image:
        return Image.new("RGB", self.size, "grey")


class PictureProbe(NamedTuple):
    url: str
    question: str
    ours: Prediction
    of_grey: Prediction


def predict_for_pictures(
    weights: Checkpoint, probes: Probes, urls: Sequence[str]
) -> Generator[Phase, None, list[PictureProbe]]:
    """`urls` are data URLs."""
    if not probes.tokenizer.chat_template:
        raise Refused("A server takes pictures in a chat, and this model has no chat template. Leave out --image.")
    sampler = own_sampler(weights, Encoder(probes.tokenizer, RowCounts()), HOST)
    asked, samples = [], []
    for url in urls:
        picture = Picture.from_data_url(url)
        grey = _Grey(picture.open().size)
        for question in QUESTIONS:
            asked.append((url, question))
            samples += [_sample(sampler, picture, shown, question) for shown in (picture, grey)]
    yield Phase(name="evaluate", detail="showing the pictures to the tower")
    run_tower([each.shown for each in samples if each.shown])
    found = yield from predict(weights, [[each] for each in samples])
    pairs = zip(asked, found[::2], found[1::2], strict=True)
    return [PictureProbe(url, question, ours, of_grey) for (url, question), (ours,), (of_grey,) in pairs]


def check_pictures(client: Client, probes: Probes, asked: Sequence[PictureProbe]) -> CheckResult:
    answers, lengths = [], set()
    for each in asked:
        try:
            theirs, tokens = client.likeliest_about(each.url, each.question, probes)
        except Rejected as error:
            summary = "It refuses a picture."
            return CheckResult(name="pictures", agrees=False, summary=summary, cause=NOT_TAKEN, evidence=str(error))
        if theirs:
            answers.append((each.ours, theirs))
        if tokens and tokens != len(each.ours.prompt):
            lengths.add(f"A prompt of {len(each.ours.prompt):,} tokens has {tokens:,} in the server.")
    if not answers:
        return CheckResult(name="pictures", agrees=None, summary="It gives no log-probabilities in a chat.")
    distance = Distance.of(answers)
    grey = Distance.of([(each.ours, each.of_grey.rounded) for each in asked]).kl
    tolerance = max(distance.tolerance, GREY_SHARE * grey)
    summary = f"KL {distance.kl:.2g} at {distance.positions} positions; the tolerance is {tolerance:.2g}."
    evidence = f"A grey picture is at {grey:.2g}. {min(lengths, default='')}".rstrip()
    agrees = not math.isnan(distance.kl) and distance.kl <= tolerance
    if agrees and grey <= tolerance:
        return CheckResult(name="pictures", agrees=None, summary="These pictures change the answers too little.")
    cause = "" if agrees else OTHER_PICTURE
    return CheckResult(name="pictures", agrees=agrees, summary=summary, cause=cause, evidence=evidence)


def _sample(sampler: PictureSampler, picture: Picture, shown: sample.Picture, question: str) -> Sample:
    """The question about `picture`, with `shown` in its place. It is scored at the answer's first token."""
    try:
        prompt = sampler.prompt(Chat([{"role": "user", "content": [picture, question]}]), [shown])
    except Unshowable as reason:
        raise Refused(f"A picture cannot be sent: {reason}. Give another --image.") from None
    return Sample([*prompt.ids, 0], answers=[len(prompt)], shown=prompt.shown)

"""`verify`: whether a real server gives what was scored, and how fast."""

import math
import re
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from bitlathe.core.architecture.heads import KINDS
from bitlathe.core.checkpoint.base import Checkpoint
from bitlathe.core.checkpoint.opening import open_checkpoint
from bitlathe.core.checkpoint.quantized.reader import Export
from bitlathe.core.checkpoint.tokenizer.of_source import source_tokenizer
from bitlathe.core.errors import Refused
from bitlathe.core.events import Phase
from bitlathe.core.planning.measured_speeds import CPU, MeasuredSpeed, model_key, record_speed
from bitlathe.core.serving import checks
from bitlathe.core.serving.card import record_in_card
from bitlathe.core.serving.clients.client import Client, understood
from bitlathe.core.serving.clients.identify import client_for
from bitlathe.core.serving.connection import Connection, Unanswered, checked_url
from bitlathe.core.serving.launch import Served, find_export, plan_launch
from bitlathe.core.serving.options import ServerOptions, VerifyOptions
from bitlathe.core.serving.outcome import Verification
from bitlathe.core.serving.pictures import PictureProbe, check_pictures, predict_for_pictures
from bitlathe.core.serving.probes import Probes
from bitlathe.core.serving.programs import api_key
from bitlathe.core.serving.reference import Reference, compute_reference
from bitlathe.core.system.cards import find_cards

TIMED_TOKENS = 64
SPARE_TOKENS = 4  # of the context, which servers do not let a prompt fill
# A model goes on counting, which a server that cannot be told to ignore stops needs.
COUNTING = "1, 2, 3, 4, 5, 6, 7,"


def verify(
    export: str, server: ServerOptions, options: VerifyOptions, as_planned: bool = False
) -> Generator[Phase, None, Verification]:
    """With no `options.url`, the export's server is started and then stopped.

    `as_planned`: the server at that address is known to have been started by `serve`, on this machine.
    Whatever can be refused is refused before our own pass, which takes minutes for a large model.
    """
    url = checked_url(options.url) if options.url is not None else None
    if url and server != ServerOptions():
        raise Refused("--url names a server that runs, so the options that start one do not apply. Leave them out.")
    served = yield from find_export(export)
    weights = open_checkpoint(served.path)
    if (task := weights.architecture.task) != "generate":
        raise Refused(
            f"{export} is {KINDS[task]}, and verify compares next tokens. `bitlathe eval` compares its outputs."
        )
    launch, client = None, None
    if url:
        client = client_for(Connection(url, api_key(served.key_variable)), options.model, served.names)
        with understood(url):
            context = client.context()
    else:
        launch = plan_launch(served, server)
        context = launch.target.context
    limits = (limit - SPARE_TOKENS for limit in (context, weights.architecture.context_limit) if limit)
    length = min([options.tokens, *limits])
    if length < 2 * len(COUNTING):
        raise Refused(f"A context of {length + SPARE_TOKENS} tokens is too short to verify. Serve with 64 or more.")
    probes = Probes(source_tokenizer(served.path, None, options.trust_tokenizer_code), length)
    pictures = (yield from predict_for_pictures(weights, probes, options.pictures)) if options.pictures else []
    reference = yield from compute_reference(weights, probes)
    with ExitStack() as stack:
        if launch:
            yield Phase(name="prepare", detail=f"starting {launch.program.title}")
            process = stack.enter_context(launch.start(port=0))
            process.wait_until_ready(server.wait)
            client = client_for(process.connection, options.model, served.names)
        assert client
        try:
            rounds_activations = isinstance(weights, Export) and weights.rounds_activations
            outcome = yield from question(client, reference, rounds_activations, pictures)
        except Unanswered:
            if launch:
                process.check_alive(1)
            raise
    if options.as_is:  # the card and the run's record are about other files
        return outcome
    if files := checks.check_files(served.folder):
        outcome = outcome.model_copy(update={"checks": (*outcome.checks, files)})
    if launch:
        served = replace(served, target=launch.target)
    known = launch is not None or as_planned
    device = next((card.name for card in find_cards()), CPU) if known else None
    return _recorded(outcome, served, weights, client, device)


def question(
    client: Client, reference: Reference, rounds_activations: bool = False, pictures: Sequence[PictureProbe] = ()
) -> Generator[Phase, None, Verification]:
    probes = reference.probes

    def asking(about: str) -> Phase:
        return Phase(name="evaluate", detail=f"asking {client.title} about {about}")

    with understood(client.connection.url):
        client.prepare(probes, probes.length + SPARE_TOKENS)
        yield asking("tokens")
        results = [checks.check_token_ids(client, probes), checks.check_template(client, probes)]
        results.append(checks.check_stopping(client, reference))
        yield asking("log-probabilities")
        whole, short, long = checks.measure_distances(client, reference)
        results.append(checks.check_logprobs(whole, short, long, rounds_activations))
        if pictures:
            yield asking("the pictures")
            results.append(check_pictures(client, probes, pictures))
        yield asking("its speed")
        prompt = probes.encode(COUNTING)
        room = (client.context() or probes.length) - SPARE_TOKENS - len(prompt)
        speed = client.speed(prompt, max(2, min(TIMED_TOKENS, room)))  # the checks have warmed it up
        version = _release(client.version())
    return Verification(
        server=client.title,
        server_version=version,
        checks=tuple(results),
        kl=whole.kl if whole.positions and math.isfinite(whole.kl) else None,
        noise=whole.noise,
        tolerance=whole.tolerance,
        **speed._asdict(),
    )


def _release(version: str) -> str:
    """Only its numbers, as a build's own label may name a person or a machine.

    llama.cpp counts its commits, and calls itself b1 if it was built without their history.
    """
    match = re.match(r"b[0-9]{4,6}|[0-9]{1,4}(?:\.[0-9]{1,4}){1,2}", version)
    return match[0] if match else ""


def _recorded(
    outcome: Verification, served: Served, weights: Checkpoint, client: Client, device: str | None
) -> Verification:
    speed = None
    if outcome.agrees:
        speed = MeasuredSpeed(
            export=str(served.folder),
            time=time.time(),
            model=model_key(weights.architecture),
            engine=client.engine,
            target=served.target if served.is_ours else None,
            device=device,
            tokens_per_second=outcome.tokens_per_second,
        )
        record_speed(speed)
    return outcome.model_copy(update={"measured": speed, "card": record_in_card(served.folder, outcome, device)})

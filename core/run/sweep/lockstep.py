"""Taking several runs through the blocks together, in one thread."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing

from bitlathe.core.errors import BitlatheError
from bitlathe.core.events import Event, Phase
from bitlathe.core.project.log import failure
from bitlathe.core.project.sweeps import CandidateEvent
from bitlathe.core.system.ranks import WorkerLost

Run = Generator[Event, None, None]
Place = tuple[int, int]  # the phase, and the block within it
START, EXPORTING, SCORING = (0, 0), (2, 0), (3, 0)


def in_lockstep(runs: Mapping[str, Run]) -> Iterator[CandidateEvent]:
    """The run that is furthest behind goes on to its next block, to export or to scoring; among equals, the first.

    So all come to each block in turn, wherever they resume. One that fails ends with `Failed`.
    A lost worker ends them all.
    """
    places = dict.fromkeys(runs, START)
    with ExitStack() as stack:
        for run in runs.values():
            stack.enter_context(closing(run))
        while places:
            name = min(places, key=places.__getitem__)
            try:
                for event in runs[name]:
                    yield CandidateEvent(name=name, event=event)
                    if (place := place_of(event)) > places[name]:
                        places[name] = place
                        break
                else:
                    del places[name]
            except WorkerLost:
                raise
            except BitlatheError as error:
                del places[name]
                yield CandidateEvent(name=name, event=failure(error))


def place_of(event: Event) -> Place:
    """Every worker of a run reports each block. The later phases are the leader's alone."""
    if not isinstance(event, Phase):
        return START
    return {"quantize": (1, event.done), "export": EXPORTING, "evaluate": SCORING}.get(event.name, START)

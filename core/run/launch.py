"""Joining the ranks of a run: those that torchrun or accelerate started, or our own workers."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

import psutil
import torch
import torch.distributed as dist

from bitlathe.core.errors import Refused, RunFailed
from bitlathe.core.planning.recipe import Recipe, device_names, worker_count, worker_devices
from bitlathe.core.settings import Job
from bitlathe.core.system.devices import choose_device, default_threads, gpu_problem, usable_gpus
from bitlathe.core.system.program import RANK_COMMAND, own_command
from bitlathe.core.system.ranks import AGAIN, NCCL_ADVICE, Ranks, SumFailed, WorkerLost, quoted

CONNECTING, FOREVER = timedelta(minutes=5), timedelta(days=365)


def check_recipe(job: Job) -> None:
    """The job's rules are held against all of its workers, whoever starts them."""
    Recipe(job.model_copy(update={"workers": max(job.workers, _launched())})).checked()


def _launched() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def join_ranks(job: Job, *options: str) -> Iterator[tuple[Ranks, Job]]:
    """This process's place among the ranks, and the job as it is to do it: on one device.

    `options` are for the command of the workers that we start.
    """
    launched, size = _launched(), worker_count(job)
    if launched > 1:
        if job.workers > 1:
            raise Refused("This run's workers were started by a launcher such as torchrun. Leave out --workers.")
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        mine = job.model_copy(update={"device": _devices(job, local_rank + 1)[local_rank]})
        with joined(mine, int(os.environ["RANK"]), launched, "env://") as ranks:
            yield ranks, mine
    elif size > 1:
        threads = job.threads or max(1, default_threads() // size)
        devices = _devices(job, size)
        jobs = [job.model_copy(update={"device": name, "threads": threads}) for name in devices]
        with TemporaryDirectory(prefix="bitlathe-") as scratch:
            meeting = Path(scratch, "meeting").as_uri()
            with _started(jobs, meeting, options), joined(jobs[0], 0, size, meeting) as ranks:
                yield ranks, jobs[0]
    else:
        yield Ranks(), job


@contextmanager
def joined(job: Job, rank: int, size: int, meeting: str) -> Iterator[Ranks]:
    device = choose_device(job.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if meeting.startswith("file:") and (loopback := _loopback()):
        # One machine's workers need no open port.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    try:
        dist.init_process_group(backend, meeting, rank=rank, world_size=size)
        control = dist.new_group(backend="gloo", timeout=CONNECTING)
    except (RuntimeError, ValueError) as error:
        _abandon_group()
        message = (
            f"The workers could not connect: {quoted(error)}. Check the launcher's address and "
            "port. Between machines, set GLOO_SOCKET_IFNAME on each to the network interface that "
            "reaches the others, such as eth0."
        )
        raise Refused(f"{message} {NCCL_ADVICE}" if backend == "nccl" else message) from error
    control.set_timeout(FOREVER)  # Ranks keeps its own time
    ranks = Ranks(rank, size, control)
    try:
        try:
            ranks.prove(device)
            yield ranks
        except SumFailed as error:
            # The leader, who reports all else, may be stuck in the same sum.
            if rank and meeting.startswith("file:"):
                print(f"Worker {rank}: {error}", file=sys.stderr, flush=True)
            raise
        except Exception as error:
            ranks.announce(error)
            raise
    except BaseException:
        _abandon_group()
        raise
    dist.destroy_process_group()


def _abandon_group() -> None:
    """Destroying an NCCL group waits for the other workers. Aborting it does not."""
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group()


def orders() -> tuple[Job, int, int, str]:
    """In a worker that we started: its job and rank, the number of ranks, and where they meet.

    From now on the worker dies with its leader.
    """
    rank, size, meeting, job = sys.stdin.buffer.readline().decode().split(" ", 3)

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    Thread(target=watch, daemon=True).start()
    print("ready", flush=True)
    # NCCL logs to stdout, and nobody reads that pipe any more.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return Job.model_validate_json(job), int(rank), int(size), meeting


@contextmanager
def _started(jobs: list[Job], meeting: str, options: Sequence[str]) -> Iterator[None]:
    with ExitStack() as stack:
        workers = {}
        for rank, job in list(enumerate(jobs))[1:]:
            # In a process group of its own, so that Ctrl-C reaches only the leader.
            worker = subprocess.Popen(
                own_command(RANK_COMMAND, *options), stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
            )
            workers[rank] = stack.enter_context(worker)
            stack.callback(worker.kill)
            assert worker.stdin
            worker.stdin.write(f"{rank} {len(jobs)} {meeting} {job.model_dump_json()}\n".encode())
            worker.stdin.flush()
        try:
            if not all(worker.stdout and worker.stdout.readline() for worker in workers.values()):
                raise WorkerLost("A worker could not start; its own output has the cause.")
            yield
        except WorkerLost as error:
            for rank, worker in workers.items():
                with suppress(subprocess.TimeoutExpired):
                    status = worker.wait(1)
                    if status < 0:
                        raise RunFailed(
                            f"Worker {rank} was killed by signal {-status}, most often for want of memory. {AGAIN}"
                        ) from error
            raise


def _devices(job: Job, count: int) -> list[str]:
    """`worker_devices`, after the refusal of any card that torch cannot use."""
    names = device_names(job)
    if names == ["auto"] and (problem := gpu_problem()):
        raise Refused(f"{problem} To share the run among CPU workers instead, add --device cpu.")
    on_gpus = "cuda" in {choose_device(name).type for name in names}
    gpus = [str(gpu) for gpu in usable_gpus()] if on_gpus else []
    return worker_devices(job, count, gpus)


def _loopback() -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.family == socket.AF_INET and each.address == "127.0.0.1" for each in addresses):
            return name
    return None

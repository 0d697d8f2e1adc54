"""The only collective calls that the guard makes. Every rank reaches each, whatever has failed."""

import pickle
import time

import torch
from torch import distributed

from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.ranks import gather

# Each check's pickled share, or None if it broke.
Notes = dict[str, bytes | None]


def has_other_ranks(run: Run) -> bool:
    return run.trainer.world_size > 1 and distributed.is_initialized()


def any_rank(run: Run, *flags: bool) -> list[bool]:
    """For each flag, whether some rank has it set. This waits for the device."""
    counts = torch.tensor(flags, dtype=torch.int64, device=run.trainer.strategy.root_device)
    distributed.all_reduce(counts)
    return [count > 0 for count in counts.tolist()]


def take_notes(run: Run, occasion: str) -> Notes:
    """What this rank's checks have to share now. It makes no collective call."""
    run.meeting = occasion
    return {
        type(listener).__name__: run.call(listener, lambda share=share: pickle.dumps(share()))
        for listener, share in run.handlers["share"]
    }


def meet(run: Run, occasion: str, mine: Notes) -> None:
    """Lets the checks compare notes, and gives every rank all the ranks' new findings."""
    run.meeting = occasion
    everyones = gather(mine)
    for listener, on_shared in run.handlers["on_shared"]:
        packed = [notes.get(type(listener).__name__) for notes in everyones]
        shares = [None if data is None else pickle.loads(data) for data in packed]
        if all(share is not None for share in shares):
            run.call(listener, on_shared, shares)
    pool_findings(run)
    if occasion == "end":
        # gloo's threads need the GIL to free this meeting's tensors. If the process has begun
        # to exit by then, they abort it.
        time.sleep(0.1)


def pool_findings(run: Run) -> None:
    """Keeps one rank's account of each rule, since ranks word the same mistake differently."""
    reporter: dict[tuple[str, str], int] = {}
    run.unannounced = [
        (finding, excuse)
        for rank, found in enumerate(gather(run.unannounced))
        for finding, excuse in found
        if reporter.setdefault((finding.rule, finding.severity), rank) == rank
    ]

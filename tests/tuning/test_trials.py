"""Real trials, on effects that don't depend on the machine's speed."""

import math
import os
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest

from lit_guide._command.job import parse_job
from lit_guide._tuning.lab import Lab, Rejected
from lit_guide._tuning.protocol import Check, OutOfTime, TrialFailed
from lit_guide._tuning.techniques import FAMILIES, Technique, offers
from lit_guide._tuning.trial import Trial
from tests.command.jobs import job, named, write
from tests.helpers import needs_cuda

pytestmark = pytest.mark.slow

BF16 = (Technique("precision", "bf16", {"trainer.precision": "bf16-mixed"}, "bfloat16"),)
COMPILE = (Technique("compile", "compile", {"model.init_args.compile": "aot_eager"}),)


def own(name, **arguments):
    return named(f"tests.tuning.project.{name}", **arguments)


def starter(**parts):
    args = ["--config", write(job(**parts))]
    return partial(Trial, args, parse_job(args))


@contextmanager
def opened(**parts):
    with closing(Lab(starter(**parts), time.monotonic() + 200)) as lab:
        lab.open()
        yield lab


def offered(lab, family):
    return (dict(offers(parse_job(["--config", "job.yaml"]), lab.facts, FAMILIES))[family][0],)


def reaches(process, status):
    """Signals take effect a little later. A process that has gone counts as a zombie."""
    deadline = time.monotonic() + 60
    try:
        while process.status() != status and time.monotonic() < deadline:
            time.sleep(0.01)
        return process.status() == status
    except psutil.NoSuchProcess:
        return status == psutil.STATUS_ZOMBIE


def faulty(fault):
    return {"model": {"model": own("FaultyInBf16", fault=fault)}}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("segfault", "crashed with SIGSEGV"),
        ("kill", "killed, most likely for lack of memory"),
        ("memory", "ran out of memory"),
    ],
)
def test_a_trial_that_dies_tells_why(fault, reason):
    trial = starter(**faulty(fault))(BF16, None)
    with closing(trial), pytest.raises(TrialFailed, match=reason):
        trial.answer(math.inf, time.monotonic() + 200)


def test_a_trial_that_hangs_is_given_up_and_ended():
    with closing(starter(**faulty("hang"))(BF16, None)) as trial:
        while not os.path.exists("pid") or not Path("pid").read_text():
            with pytest.raises(TrialFailed, match="far slower or hangs"):
                trial.answer(0.1, math.inf)
        with pytest.raises(OutOfTime):
            trial.answer(math.inf, time.monotonic())
    assert not psutil.pid_exists(int(Path("pid").read_text()))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("loss", "changes the loss"), ("gradients", "changes the gradients by 50%")],
)
def test_a_setting_that_computes_something_else_is_rejected(fault, reason):
    with opened(**faulty(fault)) as lab, pytest.raises(Rejected, match=reason):
        lab.compare(BF16, (), least=1.02, seconds=1)


def test_a_fused_optimizer_that_steps_differently_is_rejected():
    model = {"optimizer": own("HastyWhenFused"), "accumulate": 2}
    with opened(model=model) as lab, pytest.raises(Rejected, match="optimizer's step by 100%"):
        lab.check(offered(lab, "fused"))


def test_dropout_and_noise_are_not_taken_for_a_change_but_a_miscompilation_is():
    scaled = Technique("fault", "fault", {"model.init_args.model.init_args.compiled_scale": 1.2})
    with opened(model={"model": own("DropsEverywhere")}, data={"train": own("Images")}) as lab:
        lab.check(offered(lab, "channels_last") + offered(lab, "fused"))
        lab.check(offered(lab, "precision"))
        lab.check(COMPILE)
        with pytest.raises(Rejected, match="changes the loss"):
            lab.check((*COMPILE, scaled))


def test_a_trial_outlasts_a_short_job_and_meets_its_short_batch_early():
    parts = {
        "model": {"scheduler": named("torch.optim.lr_scheduler.OneCycleLR", max_lr=0.1)},
        "data": {"train": named("Blobs", size=83), "val_fraction": 0},
        "trainer": {"max_epochs": 2, "max_steps": 15, "callbacks": [own("Sizes")]},
    }
    with closing(starter(**parts)((), Check())) as trial:
        facts = trial.answer(200, math.inf).facts
        steps = trial.answer(200, math.inf).steps
        assert Path("sizes").read_text().split() == ["8", "3", "8", "8"]
        while steps < 40:
            trial.ask_for_turn(0.05)
            steps += trial.answer(200, math.inf).steps
    assert (facts.steps, facts.is_bound_by_steps) == (15, True)


def test_a_steps_time_includes_its_loading():
    with closing(starter(data={"train": own("SlowBlobs"), "val_fraction": 0})((), None)) as trial:
        trial.answer(200, math.inf)
        # Eight samples that each sleep for 0.01 s.
        assert trial.answer(200, math.inf).step_seconds >= 0.08


def test_workers_stand_still_between_turns_and_end_with_the_trial():
    before = set(psutil.Process().children(recursive=True))
    data = {"train": own("SlowBlobs"), "num_workers": 2, "val_fraction": 0}
    with closing(starter(data=data)((), None)) as trial:
        trial.answer(200, math.inf)
        trial.answer(200, math.inf)
        started = set(psutil.Process().children(recursive=True)) - before
        of_the_trial = [p for p in started if p.parent().parent().ppid() == os.getpid()]
        # Where mpi4py is installed, Lightning also starts a daemon of MPI's.
        workers = [p for p in of_the_trial if p.exe() == p.parent().exe()]
        assert [reaches(worker, psutil.STATUS_STOPPED) for worker in workers] == [True, True]
    assert all(reaches(worker, psutil.STATUS_ZOMBIE) for worker in workers)


@needs_cuda
@pytest.mark.parametrize("family", ["precision", "tf32", "pin_memory", "cudnn_benchmark", "fused"])
def test_each_technique_passes_its_check_and_is_timed_on_cuda(family):
    parts = {"model": {"model": own("DropsEverywhere")}, "data": {"train": own("Images")}}
    with opened(**parts, trainer={"accelerator": "cuda"}) as lab:
        measured = lab.compare(offered(lab, family), (), least=1.02, seconds=1)
    assert 0 < measured.memory_bytes < 2**30

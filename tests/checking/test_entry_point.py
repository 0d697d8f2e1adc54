"""LIT_GUIDE=1, through the entry points of the installed package."""

import sys

import lightning.pytorch as pl
import pytest
import pytorch_lightning

from lit_guide import ClassificationModule, GuideDataModule
from lit_guide.callbacks import Guard, GuardError
from tests.checking.jobs import Long, long_job_of
from tests.helpers import blobs, mlp, quiet_trainer, run_python


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setenv("LIT_GUIDE", "1")


def guards(trainer):
    return [callback for callback in trainer.callbacks if isinstance(callback, Guard)]


@pytest.mark.parametrize("namespace", [pl, pytorch_lightning])
def test_an_error_is_shown_and_the_run_goes_on(namespace, capsys):
    class Forgetful(long_job_of(namespace)):
        def optimizer_zero_grad(self, *_):
            pass

    trainer = quiet_trainer(namespace, max_steps=10)
    trainer.fit(Forgetful())
    assert trainer.global_step == 10
    assert "error[stale-gradients]" in capsys.readouterr().out


@pytest.mark.parametrize("namespace", [pl, pytorch_lightning])
def test_a_trainer_that_is_given_a_guard_gets_no_second(namespace):
    own = Guard()
    assert guards(quiet_trainer(namespace, callbacks=[own])) == [own]


@pytest.mark.parametrize("is_appended", [True, False])
def test_a_guard_that_comes_later_takes_its_place(is_appended, capsys):
    own, job, trainer = Guard(), Long(), quiet_trainer(max_steps=2)
    if is_appended:
        trainer.callbacks.append(own)
    else:
        job.configure_callbacks = lambda: own
    trainer.fit(job)
    assert guards(trainer) == [own]
    assert capsys.readouterr().out.count("Guard: ") == 1


def test_a_guide_modules_guard_still_raises():
    module = ClassificationModule(mlp(), 3, loss=lambda logits, _: logits.sum() * float("nan"))
    trainer = quiet_trainer()
    with pytest.raises(GuardError):
        trainer.fit(module, GuideDataModule(blobs()))
    assert len(guards(trainer)) == 1


def test_a_guard_that_cannot_load_stops_nothing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lit_guide.callbacks", None)
    assert guards(quiet_trainer()) == []
    assert "LIT_GUIDE=1 is ignored" in capsys.readouterr().err


@pytest.mark.slow
def test_without_the_variable_nothing_is_added_or_loaded(monkeypatch):
    monkeypatch.setenv("LIT_GUIDE", "0")
    done = run_python(
        "-c",
        "import sys, lightning; lightning.Trainer(logger=False);"
        "print(sorted(name for name in sys.modules if name.startswith('lit_guide')))",
    )
    assert done.stdout.strip() == "['lit_guide', 'lit_guide._entry_point']"

"""Guard and EvalModeAssertion: their arguments, their output and their failures."""

import pickle
import re

import pytest
import torch
from torch import nn

from lit_guide import ClassificationModule
from lit_guide.callbacks import EvalModeAssertion, Guard, GuardError
from lit_guide.callbacks._guard.evaluation import EvaluationRecorder
from lit_guide.callbacks.checks.mode.train_mode_in_eval import TrainModeInEval
from tests.callbacks.jobs import Plain, at, fit, loader, score_by_hand
from tests.checks.jobs import Job, run_job
from tests.helpers import mlp, quiet_trainer

MODE, GRAD = "train-mode-in-eval", "grad-in-eval"


class Faulty(Plain):
    """Breaks both rules, in two parts of its network."""

    def __init__(self):
        parts = nn.Sequential()
        parts.encoder, parts.head = mlp(outputs=4, dropout=0.5), mlp(dropout=0.5)
        super().__init__(parts)

    @torch.enable_grad()
    def validation_step(self, batch, batch_idx):
        self.train()
        self.log("val_loss", self.loss(batch))


def found_by(guard):
    fit(Faulty(), guard)
    return {finding.rule: finding.where for finding in guard.findings if finding.severity != "hint"}


def test_a_finding_says_what_where_why_and_how_to_fix_it_once(capsys):
    guard = Guard(select=[MODE])
    fit(Faulty(), guard, max_epochs=3, num_sanity_val_steps=0)
    assert re.sub(r"py:\d+", "py:N", capsys.readouterr().out).splitlines() == [
        f"warning[{MODE}] net.encoder.2 (Dropout) and 1 more layer ran in train mode during "
        "validation, at step 4.",
        "  Scores are noisy and too low, so the wrong checkpoint may be kept.",
        "  Called at jobs.py:N, in loss.",
        "  Fix: remove the call to train(), or restore eval mode before the forward pass.",
        f'  If intended: Guard(ignore=["{MODE}:net"])',
        "Guard: 1 finding.",
        f"  warning[{MODE}] net.encoder.2",
    ]


def test_the_suggested_excuses_silence_their_findings(capsys):
    assert len(found_by(Guard())) == 2
    excuses = re.findall(r'ignore=\["(.*)"\]', capsys.readouterr().out)
    assert found_by(Guard(ignore=excuses)) == {}


def test_a_later_run_does_not_repeat_a_finding(capsys):
    module, guard = Faulty(), Guard(select=[MODE])
    trainer = fit(module, guard)
    trainer.validate(module, loader(), verbose=False)
    assert len(guard.findings) == capsys.readouterr().out.count("Fix:") == 1


def test_a_later_fit_with_the_same_mistake_is_not_called_clean(capsys):
    guard = Guard(select=[MODE])
    fit(Faulty(), guard)
    capsys.readouterr()
    fit(Faulty(), guard)
    assert capsys.readouterr().out == "Guard: no new findings.\n"


def test_a_hint_waits_for_the_closing_summary_and_never_raises(capsys):
    probe = at(
        "on_train_start", lambda module: module(torch.ones(2, 4, device=module.device)).shape
    )
    fit(Plain(), probe, Guard(raise_on="warning", select=[GRAD]))
    assert capsys.readouterr().out.startswith(f"Guard: 1 finding.\n  hint[{GRAD}]")


def test_a_sound_run_gets_one_line(capsys):
    run_job(Job, Guard())
    assert capsys.readouterr().out == "Guard: no findings.\n"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {MODE: "net.encoder.2", GRAD: "Faulty"}),
        ({"raise_on": None}, {MODE: "net.encoder.2", GRAD: "Faulty"}),
        ({"select": []}, {}),
        ({"select": [GRAD]}, {GRAD: "Faulty"}),
        ({"ignore": [MODE]}, {GRAD: "Faulty"}),
        ({"select": [GRAD], "ignore": None}, {GRAD: "Faulty"}),
        ({"ignore": MODE}, {GRAD: "Faulty"}),
        ({"ignore": [GRAD, f"{MODE}:net.encoder"]}, {MODE: "net.head.2"}),
        ({"ignore": [GRAD, f"{MODE}:net.enc"]}, {MODE: "net.encoder.2"}),
        ({"ignore": [GRAD, f"{MODE}:net.*.2"]}, {}),
        ({"ignore": [MODE, f"{GRAD}:net.head"]}, {GRAD: "net.encoder"}),
    ],
)
def test_select_and_ignore_choose_what_is_reported(options, expected):
    assert found_by(Guard(**options)) == expected


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Guard(select=["grad-in-evl"]), f"select names .* Did you mean '{GRAD}'"),
        (lambda: Guard(ignore=["xyz:net"]), f"ignore names the unknown rule 'xyz'.*{MODE}"),
        (lambda: EvalModeAssertion(ignore=["xyz"]), "unknown rule 'xyz'"),
        (lambda: Guard(ignore=[3]), r"ignore=\[3\] is not valid"),
        (lambda: Guard(select=True), "select=True is not valid"),
        (lambda: Guard(raise_on="hint"), "raise_on='hint' is not valid"),
    ],
)
def test_a_bad_argument_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(("fault", "rule"), [("train_mode", MODE), ("grad", GRAD)])
@pytest.mark.parametrize("strict", [EvalModeAssertion, lambda: Guard(raise_on="warning")])
def test_a_strict_callback_stops_every_faulty_run_and_no_sound_one(strict, fault, rule):
    callback = strict()
    fit(Plain(), at("on_train_epoch_end", score_by_hand), callback)
    faulty = at("on_train_epoch_end", lambda module: score_by_hand(module, **{fault: True}))
    for module in (Plain(), Plain()):
        with pytest.raises(GuardError, match=f"If intended: {type(callback).__name__}") as raised:
            fit(module, faulty, callback, max_epochs=3)
        assert (raised.value.finding.rule, module.global_step) == (rule, 4)


def test_the_error_survives_the_way_out_of_a_worker_process():
    with pytest.raises(GuardError) as raised:
        fit(Faulty(), EvalModeAssertion())
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.finding, str(copy)) == (raised.value.finding, str(raised.value))


def test_the_assertion_lets_pass_what_it_is_told_to():
    assert found_by(EvalModeAssertion(ignore=[f"{MODE}:net", GRAD])) == {}


def test_the_assertion_does_not_take_the_place_of_a_guard():
    trainer = quiet_trainer(callbacks=[EvalModeAssertion()])
    trainer.fit(ClassificationModule(mlp(), 3), loader(), loader())
    assert {EvalModeAssertion, Guard} <= {type(callback) for callback in trainer.callbacks}


@pytest.mark.parametrize(
    ("owner", "method", "failed"),
    [
        (TrainModeInEval, "on_evaluation", [MODE]),
        (EvaluationRecorder, "before", [MODE, GRAD]),
        (EvaluationRecorder, "after", [MODE, GRAD]),
        (EvaluationRecorder, "add_compiled_layers", [MODE, GRAD]),
    ],
)
def test_a_check_that_breaks_is_switched_off_with_one_warning(owner, method, failed, monkeypatch):
    monkeypatch.setattr(owner, method, lambda *args: 1 / 0)
    guard = Guard(select=[MODE, GRAD])
    with pytest.warns(UserWarning, match="The check") as caught:
        trainer = fit(Faulty(), guard, max_epochs=2)
    assert sum("ZeroDivisionError" in str(warning.message) for warning in caught) == len(failed)
    assert sorted(guard.failed_checks) == sorted(failed)
    assert {finding.rule for finding in guard.findings} == {MODE, GRAD} - set(failed)
    assert trainer.global_step == 8


def test_the_closing_summary_lists_a_check_that_broke(capsys, monkeypatch):
    monkeypatch.setattr(TrainModeInEval, "on_evaluation", lambda *args: 1 / 0)
    with pytest.warns(UserWarning, match="The check"):
        fit(Faulty(), Guard(select=[MODE]))
    assert f"Not fully checked, because the check broke: {MODE}." in capsys.readouterr().out

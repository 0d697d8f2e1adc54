"""Bad input ends in a few lines and status 2. A bug keeps its traceback."""

from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lit_guide.__main__ import main
from tests.command import project
from tests.command.jobs import checkpoint, job, named, run, write
from tests.helpers import run_python

ONE_CYCLE = "torch.optim.lr_scheduler.OneCycleLR"
RAISING = {"callbacks": [named("Spy"), named("lit_guide.callbacks.EvalModeAssertion")]}
BAD_CONFIGS = {
    "misspelt section": ({"trainr": {"max_epochs": 1}}, "Did you mean 'trainer'"),
    "misspelt trainer key": ({"trainer": {"max_epoch": 1}}, "Did you mean 'max_epochs'"),
    "misspelt module key": ({"model": {"clip_nrom": 1}}, "Did you mean 'clip_norm'"),
    "misspelt data key": ({"data": {"batchsize": 1}}, "Did you mean 'batch_size'"),
    "misspelt network key": ({"model": {"model": named("Net", widht=1)}}, "Did you mean 'width'"),
    "misspelt optimizer key": (
        {"model": {"optimizer": named("torch.optim.SGD", momentun=0.9)}},
        "Did you mean 'momentum'",
    ),
    "misplaced optimizer": ({"optimizer": named("torch.optim.SGD")}, "under model.init_args"),
    "unknown class": ({"model": named("lit_guide.Classification")}, "'ClassificationModule'"),
    "unknown network": ({"model": {"model": named("Nett")}}, "Did you mean 'Net'"),
    "unknown optimizer": ({"model": {"optimizer": named("torch.optim.AdamV")}}, "'AdamV'"),
    "unknown module": ({"model": {"model": named("nowhere.Net")}}, "no module 'nowhere'"),
    "unknown function": ({"data": {"collate_fn": "torch.colate"}}, "'colate'"),
    "untyped function": ({"model": {"optimizer": "tests.command.project.doubled"}}, "-> Optimizer"),
    "negative width": ({"model": {"model": named("Net", width=-1)}}, "(project.py:"),
    "wrong kind of class": ({"model": named("Net")}, "is not a LightningModule"),
    "missing argument": ({"model": named("Module")}, "needs model"),
    "scheduler's argument": ({"model": {"scheduler": named(ONE_CYCLE)}}, "It needs max_lr"),
    "wrong type": ({"trainer": {"max_epochs": "ten"}}, "max_epochs: ten is not valid"),
    "decimal comma": ({"model": {"lr": "0,1"}}, "with a point"),
    "negative rate": ({"model": {"lr": -1}}, "lr=-1"),
    "no batch": ({"data": {"batch_size": 0}}, "batch_size=0"),
    "negative seed": ({"seed_everything": -1}, "=-1"),
    "network's range": ({"model": {"model": named("Net", dropout=2)}}, "between 0 and 1"),
    "optimizer's range": ({"model": {"optimizer": named("torch.optim.SGD", lr=-1)}}, "rate: -1"),
    "scheduler's range": (
        {"model": {"scheduler": named(ONE_CYCLE, max_lr=0.1, pct_start=2)}},
        "pct_start",
    ),
    "trainer's range": ({"trainer": {"max_epochs": -5}}, "max_epochs"),
    "trainer's accumulation": ({"trainer": {"accumulate_grad_batches": 0}}, "accumulate_grad"),
    "trainer's interval": ({"trainer": {"val_check_interval": 100}}, "val_check_interval"),
    "trainer's clipping": ({"trainer": {"gradient_clip_val": -1}}, "gradient_clip_val=-1"),
    "root is a file": ({"trainer": {"default_root_dir": "job.yaml"}}, "is a file"),
    "unknown accelerator": ({"trainer": {"accelerator": "cpus"}}, "cpus"),
    "empty dataset": ({"data": {"train": named("Blobs", size=0)}}, "empty"),
    "no data": ({"data": {"train": None}}, "train"),
    "unlogged monitor": ({"model": {"monitor": "val_acc"}}, "val_accuracy"),
    "no scalar": ({"model": named("NoScalar", model=named("Net"))}, "step"),
    "label too large": ({"data": {"train": named("Blobs", classes=4)}}, "num_classes"),
}


@pytest.mark.parametrize(("parts", "words"), BAD_CONFIGS.values(), ids=BAD_CONFIGS)
def test_a_bad_config_is_named(parts, words, refusal):
    assert words in refusal(run, "fit", **parts)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["fti"], "invalid choice"),
        (["fit"], "There is no model"),
        (["fit", "--config", "nowhere.yaml"], "nowhere.yaml'. Give the path"),
        (["fit", "--config", "job.yaml", "--trainer.max_epoch=1"], "Did you mean 'max_epochs'"),
        (["fit", "--config", "job.yaml", "--model.lrr=1"], "Did you mean 'lr'"),
        (["test", "--config", "job.yaml", "--ckpt_path", "last"], "Run fit first"),
        (["fit", "--config", "job.yaml", "--ckpt_path", "best"], "Run fit first"),
        (["test", "--config", "job.yaml", "--ckpt_path", "gone.ckpt"], "does not exist"),
        (["test", "--config", "job.yaml", "--ckpt_path", "job.yaml"], "damaged"),
    ],
)
def test_bad_usage_is_named(arguments, words, refusal):
    write(job())
    assert words in refusal(main, arguments)


@pytest.mark.parametrize("path", ["last", checkpoint()])
def test_a_cut_off_checkpoint_is_named(path, refusal):
    run("fit")
    checkpoint().write_bytes(checkpoint().read_bytes()[:-500])
    assert "damaged" in refusal(run, "test", "--ckpt_path", path)


def test_changed_bytes_are_found_without_a_checkpoint_callback(refusal):
    run("fit")
    tensor = torch.load(checkpoint())["state_dict"]["model.layers.0.weight"].numpy().tobytes()
    checkpoint().write_bytes(checkpoint().read_bytes().replace(tensor, tensor[::-1]))
    model, trainer = named("PlainModule", model=named("Net")), {"enable_checkpointing": False}
    message = refusal(run, "test", "--ckpt_path", checkpoint(), model=model, trainer=trainer)
    assert "damaged" in message


def test_a_checkpoint_of_another_size_is_named(refusal):
    run("fit")
    model = {"model": named("Net", width=3)}
    assert "size mismatch" in refusal(run, "test", "--ckpt_path", "best", model=model)


BUGGY = """from tests.command import project
class Net(project.Net):
    def {}(self, inputs=None):
        {}
"""


@pytest.mark.parametrize(
    ("method", "bug", "error"),
    [
        ("__init__", "len(3)", TypeError),
        ("__init__", "int('x')", ValueError),
        ("__init__", "self.part = project.Net()", AttributeError),
        ("forward", "raise ValueError", ValueError),
        ("forward", "inputs @ inputs[0, :2]", RuntimeError),
    ],
)
def test_a_bug_in_the_users_code_is_not_called_bad_input(method, bug, error):
    Path("my_nets.py").write_text(BUGGY.format(method, bug))
    with pytest.raises(error) as caught:
        run("fit", model={"model": named("my_nets.Net")})
    assert Path("my_nets.py").absolute() in [entry.path for entry in caught.traceback]


@pytest.mark.parametrize(
    ("source", "error"),
    [("import torch\ntorch.nn.Linaer", AttributeError), ("def (", SyntaxError), ("a", NameError)],
)
def test_a_bug_met_while_importing_is_not_called_bad_input(source, error):
    Path("my_nets.py").write_text(source)
    with pytest.raises(error):
        run("fit", model={"model": named("my_nets.Net")})


def test_a_wrong_call_of_log_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(project.Spy, "on_train_end", lambda self, _, module: module.log("a", 1.0))
    with pytest.raises(MisconfigurationException, match="on_train_end"):
        run("fit")


def test_a_run_that_the_guard_stops_exits_with_1(monkeypatch, capsys):
    monkeypatch.setattr(project.Spy, "on_validation_batch_start", lambda *a: a[2].train())
    with pytest.raises(SystemExit) as stop:
        run("fit", model={"model": named("Net", dropout=0.5)}, trainer=RAISING)
    assert stop.value.code == 1
    assert "train-mode-in-eval" in capsys.readouterr().err


@pytest.mark.slow
def test_a_process_with_a_bug_shows_its_traceback_and_exits_with_1():
    Path("my_nets.py").write_text(BUGGY.format("__init__", "len(3)"))
    config = write(job(model={"model": named("my_nets.Net")}))
    done = run_python("-m", "lit_guide", "fit", "--config", config)
    assert done.returncode == 1
    assert 'my_nets.py", line 4' in done.stderr

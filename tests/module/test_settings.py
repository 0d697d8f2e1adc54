"""Which value is in force, and what the start-up table says of it."""

import os
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.nn import functional
from torch.optim import SGD
from torch.utils.data import DataLoader, TensorDataset

from lit_guide import ClassificationModule, GuideDataModule, GuideModule
from lit_guide._practices.clipping import clipping_obstacle
from tests.helpers import blobs, mlp, quiet_trainer, weights
from tests.module.jobs import AtEachStep, classifier, fit, loader, plain_loop, table_row

sgd = partial(SGD, lr=0.3)


def flags(*_):
    return {
        "algorithms": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "matmul": torch.get_float32_matmul_precision(),
        "cudnn": torch.backends.cudnn.deterministic,
        "environment": {k: v for k, v in os.environ.items() if k.startswith(("PL_", "CUBLAS"))},
    }


def test_the_table_shows_each_setting_and_its_source(capsys):
    fit(classifier(seed=7, accumulate=2), gradient_clip_val=0.5)
    output = capsys.readouterr().out
    assert table_row(output, "seed") == ("7", "module")
    assert table_row(output, "accumulate") == ("2", "module")
    assert table_row(output, "clip_norm") == ("0.5", "Trainer")
    assert table_row(output, "optimizer") == ("AdamW, lr 0.001", "default")
    assert "precision='32-true'" in table_row(output, "precision")[1]
    assert "deterministic=False" in table_row(output, "deterministic")[1]


def test_the_table_names_the_guarantee_that_an_own_loader_turns_off(capsys):
    fit(classifier())
    assert "aren't keyed" in table_row(capsys.readouterr().out, "data")[1]
    quiet_trainer().fit(classifier(), GuideDataModule(blobs()))
    assert table_row(capsys.readouterr().out, "data")[0] == "36 train, 4 val"


@pytest.mark.parametrize("clip", [0, 0.05])
def test_trainer_values_win(clip):
    module, network = classifier(optimizer=sgd, accumulate=4, clip_norm=0.3), mlp()
    fit(module, accumulate_grad_batches=2, gradient_clip_val=clip)
    plain_loop(network, loader(), sgd(network.parameters()), window=2, clip=clip)
    torch.testing.assert_close(module.model.state_dict(), network.state_dict())


def test_one_modules_settings_do_not_reach_the_next_on_the_same_trainer():
    class Plain(LightningModule):
        def validation_step(self, batch):
            pass

    trainer = fit(classifier(accumulate=5, clip_norm=0.1, precision="bf16-mixed"))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(classifier(accumulate=3, clip_norm=None, precision="64-true"), loader())
    assert (trainer.accumulate_grad_batches, trainer.gradient_clip_val) == (3, None)
    assert trainer.precision == "64-true"
    trainer.validate(Plain(), loader())
    assert (trainer.accumulate_grad_batches, trainer.precision) == (1, "32-true")


@pytest.mark.parametrize(
    ("on_module", "on_trainer", "expected"),
    [
        ({}, {}, {"algorithms": True, "warn_only": True, "benchmark": False, "cudnn": True}),
        ({}, {"deterministic": False}, {"algorithms": True}),
        ({}, {"deterministic": True}, {"algorithms": True, "warn_only": False}),
        ({}, {"benchmark": True}, {"benchmark": True}),
        ({"deterministic": False}, {}, {"algorithms": False, "benchmark": True}),
        (
            {"deterministic": False},
            {"deterministic": True},
            {"algorithms": True, "benchmark": False},
        ),
        ({"matmul_precision": "high"}, {}, {"matmul": "high"}),
    ],
)
def test_global_flags_hold_for_the_run_only(on_module, on_trainer, expected):
    spy = AtEachStep(flags)
    trainer = quiet_trainer(callbacks=[spy], **on_trainer)
    before = flags()
    trainer.fit(classifier(**on_module), loader())
    assert {name: spy.seen[0][name] for name in expected} == expected
    assert flags() == before


def test_global_flags_are_restored_after_an_exception():
    before = flags()
    with pytest.raises(ZeroDivisionError):
        fit(classifier(matmul_precision="medium", seed=1), callbacks=[AtEachStep(lambda *_: 1 / 0)])
    assert flags() == before


class Manual(ClassificationModule):
    def __init__(self, **options):
        super().__init__(mlp(), 3, optimizer=sgd, **options)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.step(batch).loss)
        self.optimizers().step()


def test_default_clipping_is_off_under_manual_optimization(capsys):
    module, network = Manual(), mlp()
    fit(module)
    value, source = table_row(capsys.readouterr().out, "clip_norm")
    assert (value, "manual optimization" in source) == ("off", True)
    assert torch.equal(
        weights(module), weights(plain_loop(network, loader(), sgd(network.parameters())))
    )


@pytest.mark.parametrize("options", [{"clip_norm": 0.5}, {"accumulate": 2}])
def test_a_users_value_raises_under_manual_optimization(options):
    with pytest.raises(ValueError, match="can't apply to manual optimization"):
        fit(Manual(**options))


class Sparse(GuideModule):
    def __init__(self, as_layer, **options):
        super().__init__(optimizer=sgd, **options)
        self.table = nn.Embedding(9, 3, sparse=as_layer)

    def step(self, batch):
        return functional.embedding(batch[0], self.table.weight, sparse=True).square().mean()


@pytest.mark.parametrize("as_layer", [True, False])
def test_sparse_gradients_turn_default_clipping_off_and_refuse_a_users(as_layer, capsys):
    data, module = DataLoader(TensorDataset(torch.arange(9)), 2), Sparse(as_layer, accumulate=2)
    before = weights(module)
    fit(module, data)
    assert (weights(module).abs() < before.abs()).all()
    assert capsys.readouterr().out.count("can't apply to sparse gradients") == 1
    with pytest.raises(ValueError, match="can't apply to sparse gradients"):
        fit(Sparse(as_layer, clip_norm=0.5), data)


def test_sharding_stands_in_the_way_of_clipping():
    trainer = quiet_trainer()
    # FSDP itself needs a GPU.
    trainer._accelerator_connector.strategy = FSDPStrategy()
    assert clipping_obstacle(trainer, classifier()) == "sharded parameters"


def test_an_own_clipping_hook_may_choose_its_own_limit():
    class Tighter(ClassificationModule):
        def configure_gradient_clipping(
            self, optimizer, gradient_clip_val, gradient_clip_algorithm
        ):
            self.clip_gradients(optimizer, 0.05)

    module, network = Tighter(mlp(), 3, optimizer=sgd), mlp()
    fit(module)
    plain_loop(network, loader(), sgd(network.parameters()), clip=0.05)
    torch.testing.assert_close(module.model.state_dict(), network.state_dict())

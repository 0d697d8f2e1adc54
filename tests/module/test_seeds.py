"""What the seed governs, and whose seed it is."""

import os
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from lit_guide import GuideDataModule, GuideModule
from tests.helpers import blobs, mlp, quiet_trainer, weights
from tests.module.jobs import classifier, fit, loader, table_row


class Noisy(GuideModule):
    def __init__(self, **options):
        super().__init__(**options)
        self.network = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))

    def forward(self, inputs):
        return self.network(inputs) + torch.rand(1)

    def step(self, batch):
        inputs = batch[0] + random.random() + np.random.rand()
        return functional.cross_entropy(self(inputs), batch[1])


def jitter(inputs):
    return inputs + torch.randn(4)


def train(module, ckpt_path=None, **trainer_options):
    trainer = quiet_trainer(**{"max_epochs": 2, **trainer_options})
    trainer.fit(
        module, GuideDataModule(blobs(), batch_size=8, train_transform=jitter), ckpt_path=ckpt_path
    )
    return weights(module).tolist()


def test_the_same_seed_gives_the_same_weights_and_another_gives_others():
    first, other, again = (train(Noisy(seed=seed)) for seed in (1, 2, 1))
    assert first == again != other


@pytest.mark.parametrize("governed", ["dropout", "order", "own loader's order"])
def test_the_seed_governs(governed):
    def run(seed):
        module = classifier(mlp(dropout=0.5 * (governed == "dropout")), seed=seed)
        torch.rand(random.SystemRandom().randrange(1, 99))
        data = DataLoader(blobs(), 8, shuffle=governed != "dropout")
        quiet_trainer().fit(
            module, GuideDataModule(blobs(), batch_size=8) if governed == "order" else data
        )
        return weights(module).tolist()

    assert run(1) == run(1) != run(2)


def test_validation_and_its_sanity_check_do_not_shift_the_training_draws():
    often = train(Noisy(seed=1), val_check_interval=1)
    assert often == train(Noisy(seed=1), num_sanity_val_steps=0)


@pytest.mark.parametrize("set_seed", [seed_everything, torch.manual_seed])
def test_none_keeps_the_seed_in_force(set_seed, capsys):
    def run(seed):
        set_seed(seed)
        return train(Noisy())

    first = run(123)
    assert table_row(capsys.readouterr().out, "seed")[0] == "123"
    assert torch.initial_seed() == 123
    assert first == run(123) != run(124)


def test_a_seed_set_after_the_module_is_built_is_kept(capsys):
    module = classifier()
    seed_everything(5)
    fit(module)
    assert table_row(capsys.readouterr().out, "seed") == ("5", "seed_everything")


@pytest.mark.parametrize("set_seed", [seed_everything, torch.manual_seed])
def test_the_table_says_when_the_modules_seed_replaces_another(set_seed, capsys):
    set_seed(5)
    environment = os.environ.get("PL_GLOBAL_SEED")
    fit(classifier(seed=6))
    value, source = table_row(capsys.readouterr().out, "seed")
    assert (value, source.endswith("(5)")) == ("6", True)
    assert os.environ.get("PL_GLOBAL_SEED") == environment


def test_a_drawn_seed_is_shown_stored_and_repeats_the_run(capsys):
    first = train(Noisy(), enable_checkpointing=True)
    shown = int(table_row(capsys.readouterr().out, "seed")[0])
    saved = torch.load("lightning_logs/version_0/checkpoints/last.ckpt", weights_only=True)
    assert saved["lit_guide"]["seed"] == shown
    assert train(Noisy()) != first
    assert train(Noisy(seed=shown)) == first


def test_a_resumed_run_goes_on_with_its_drawn_seed(capsys):
    train(Noisy(), max_epochs=1, enable_checkpointing=True)
    shown = int(table_row(capsys.readouterr().out, "seed")[0])
    last = "lightning_logs/version_0/checkpoints/last.ckpt"
    resumed = train(Noisy(), last, max_epochs=3, enable_checkpointing=True)
    assert resumed == train(Noisy(seed=shown), max_epochs=3)


def test_a_resumed_run_keeps_the_users_seed_and_says_that_it_differs(capsys):
    train(Noisy(seed=1), max_epochs=1, enable_checkpointing=True)
    capsys.readouterr()
    train(
        Noisy(seed=2), "lightning_logs/version_0/checkpoints/last.ckpt", enable_checkpointing=True
    )
    value, source = table_row(capsys.readouterr().out, "seed")
    assert (value, source.endswith("the checkpoint had 1")) == ("2", True)


def test_repeated_predictions_draw_new_samples():
    module, trainer = Noisy(seed=1), quiet_trainer()
    first, second = (trainer.predict(module, loader())[0] for _ in range(2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("set_seed", [seed_everything, torch.manual_seed])
def test_modules_that_are_built_first_and_fitted_later_keep_their_seeds(set_seed, capsys):
    modules = [(set_seed(seed), classifier())[1] for seed in (1, 2)] + [classifier(seed=7)]
    for module, seed in zip(modules, ("1", "2", "7"), strict=True):
        fit(module)
        assert table_row(capsys.readouterr().out, "seed")[0] == seed


def test_the_table_says_when_a_second_fit_repeats_the_firsts_draws(capsys):
    fit(module := classifier(seed=1))
    assert table_row(capsys.readouterr().out, "seed")[1] == "module"
    fit(module)
    assert "repeat" in table_row(capsys.readouterr().out, "seed")[1]

"""Final weights equal those of a plain PyTorch loop."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, StepLR
from torch.utils.data import DataLoader, TensorDataset

from lit_guide import ClassificationModule, GuideModule, RegressionModule, StepOutput
from tests.helpers import blobs, mlp, needs_cuda, weights
from tests.module.jobs import AtEachStep, classifier, fit, gradient, loader, plain_loop

sgd = partial(SGD, lr=0.3, momentum=0.9)


def assert_same(module, network):
    torch.testing.assert_close(weights(module), weights(network), atol=1e-5, rtol=0)


def test_the_defaults_are_adamw_clipped_at_one():
    data = DataLoader(TensorDataset(blobs().tensors[0] * 9, blobs(seed=1).tensors[1]), 2)
    module, network, unclipped = classifier(), mlp(), mlp()
    fit(module, data, max_epochs=3)
    assert_same(module, plain_loop(network, data, AdamW(network.parameters()), epochs=3, clip=1.0))
    plain_loop(unclipped, data, AdamW(unclipped.parameters()), epochs=3)
    assert (weights(module) - weights(unclipped)).abs().max() > 1e-4


@pytest.mark.parametrize("clip", [None, 0.05])
@pytest.mark.parametrize(("size", "window"), [(40, 1), (32, 2), (25, 4), (41, 4), (9, 5)])
def test_accumulation_equals_one_large_batch(size, window, clip):
    module, network = classifier(optimizer=sgd, accumulate=window, clip_norm=clip), mlp()
    fit(module, loader(size), max_epochs=3)
    plain_loop(network, loader(size), sgd(network.parameters()), epochs=3, window=window, clip=clip)
    assert_same(module, network)


@needs_cuda
@pytest.mark.parametrize("clip", [None, 0.05])
def test_accumulation_on_cuda_equals_one_large_batch_on_the_cpu(clip):
    module = classifier(optimizer=sgd, accumulate=4, clip_norm=clip, precision="32-true")
    fit(module, loader(41), max_epochs=3, accelerator="cuda")
    network = mlp()
    plain_loop(network, loader(41), sgd(network.parameters()), epochs=3, window=4, clip=clip)
    assert_same(module, network)


@pytest.mark.parametrize("seed", range(8))
def test_batches_of_any_sizes_are_weighted_by_count(seed):
    draw = random.Random(seed)
    batches = [blobs(draw.randint(1, 9), seed=i).tensors for i in range(draw.randint(1, 9))]
    window = draw.randint(2, 5)
    module, network = classifier(optimizer=sgd, accumulate=window), mlp()
    # A DataLoader over ready batches has a length for some seeds, and is a bare stream for others.
    fit(module, DataLoader(batches, batch_size=None) if seed % 2 else iter(batches))
    assert_same(
        module, plain_loop(network, batches, sgd(network.parameters()), window=window, clip=1)
    )


def test_accumulation_counts_tokens_and_skips_a_batch_with_none():
    inputs, labels = blobs(60).tensors
    inputs, labels = inputs.view(12, 5, 4), labels.view(12, 5).clone()
    labels[::3, 2:] = labels[2:4] = -100
    data = DataLoader(TensorDataset(inputs, labels), 2)
    module, network = classifier(optimizer=sgd, accumulate=4, clip_norm=None), mlp()
    fit(module, data)
    assert_same(module, plain_loop(network, data, sgd(network.parameters()), window=4))


def test_accumulation_with_class_weights_equals_one_large_batch():
    def train(batch_size, accumulate):
        loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 0.2]))
        module = classifier(optimizer=sgd, loss=loss, accumulate=accumulate)
        fit(module, loader(40, batch_size))
        return module

    assert_same(train(4, accumulate=5), train(20, accumulate=1))


@pytest.mark.parametrize(
    "scheduler", [partial(StepLR, step_size=1, gamma=0.5), partial(CosineAnnealingLR, T_max=4)]
)
def test_an_epoch_scheduler_steps_once_per_epoch(scheduler):
    module, network = classifier(optimizer=sgd, scheduler=scheduler, accumulate=2), mlp()
    fit(module, loader(37), loader(), max_epochs=4)
    optimizer = sgd(network.parameters())
    plain_loop(
        network, loader(37), optimizer, epochs=4, window=2, clip=1, each_epoch=scheduler(optimizer)
    )
    assert_same(module, network)


def test_one_cycle_gets_the_runs_length_in_optimizer_steps():
    scheduler = partial(OneCycleLR, max_lr=0.5)
    module, network = classifier(optimizer=sgd, scheduler=scheduler, accumulate=2), mlp()
    fit(module, loader(37), max_epochs=4)
    optimizer = sgd(network.parameters())
    cycle = scheduler(optimizer, total_steps=3 * 4)
    plain_loop(network, loader(37), optimizer, epochs=4, window=2, clip=1, each_step=cycle)
    assert_same(module, network)


def test_hooks_see_the_true_gradient_of_a_short_window():
    after_backward = []

    class Watching(ClassificationModule):
        def on_after_backward(self):
            after_backward.append(gradient(self))

    spy, network = AtEachStep(lambda _, module: gradient(module)), mlp()
    fit(Watching(mlp(), 3, accumulate=4, clip_norm=1e-3), loader(17), callbacks=[spy])
    inputs, labels = blobs(17).tensors
    functional.cross_entropy(network(inputs), labels).backward()
    torch.testing.assert_close(spy.seen, [gradient(network)])
    torch.testing.assert_close(after_backward[-1], gradient(network))


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_an_own_training_step_is_weighted_too_and_may_skip_a_batch():
    class Own(GuideModule):
        def __init__(self):
            super().__init__(optimizer=sgd, accumulate=3, clip_norm=None)
            self.network = mlp()

        def training_step(self, batch, batch_idx):
            if batch_idx == 2:
                return None
            return functional.cross_entropy(self.network(batch[0]), batch[1])

    module, network, batches = Own(), mlp(), list(loader(35))
    fit(module, loader(35))
    del batches[2]
    assert_same(module, plain_loop(network, batches, sgd(network.parameters()), window=2))


def test_parameter_groups_keep_their_own_rate_and_lr_sets_the_rest():
    def groups(network):
        return [
            {"params": network[0].parameters(), "lr": 0.01},
            {"params": network[3].parameters()},
        ]

    class Grouped(ClassificationModule):
        def configure_parameter_groups(self):
            return groups(self.model)

    module, network = Grouped(mlp(), 3, optimizer=sgd, lr=0.1, clip_norm=None), mlp()
    fit(module)
    assert_same(module, plain_loop(network, loader(), sgd(groups(network), lr=0.1)))


def test_gradients_are_cleared_to_none_before_each_step():
    cleared = []

    class Watching(ClassificationModule):
        def on_before_backward(self, loss):
            cleared.append(all(p.grad is None for p in self.parameters()))

    fit(Watching(mlp(), 3, accumulate=2))
    assert cleared == [True, False, True, False, True]


def test_a_batch_with_a_count_of_zero_adds_nothing():
    class Masked(ClassificationModule):
        def step(self, batch):
            kept = batch[1] >= 0
            losses = functional.cross_entropy(self(batch[0]), batch[1].abs(), reduction="none")
            return StepOutput((losses * kept).sum() / kept.sum(), count=kept.sum())

    batch, network = blobs(8).tensors, mlp()
    module = Masked(mlp(), 3, optimizer=sgd, accumulate=2, clip_norm=None)
    module.configure_metrics = dict
    fit(module, iter([batch, (batch[0], torch.full((8,), -1))]))
    assert_same(module, plain_loop(network, [batch], sgd(network.parameters())))


def test_lbfgs_is_not_clipped_and_its_trial_steps_are_not_scored():
    inputs = blobs().tensors[0]
    targets, network = 9 * inputs.sum(1), nn.Linear(4, 1)
    first_loss = functional.mse_loss(network(inputs)[:, 0], targets).item()
    trainer = fit(RegressionModule(network, optimizer=torch.optim.LBFGS), iter([(inputs, targets)]))
    torch.testing.assert_close(network.weight, torch.full((1, 4), 9.0), atol=1e-3, rtol=0)
    assert trainer.callback_metrics["train_loss"] == pytest.approx(first_loss)

"""The rule random-in-eval: each fault beside its sound twin, and what must stay quiet."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import _get_current_function_mode
from torch.utils.data import DataLoader

from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, assert_named, assert_sound, findings_of, run_job
from tests.checks.mode.pieces import Apply, ScoresByHand, around
from tests.helpers import blobs

RULE = "random-in-eval"


def drop_path(x):
    return x.div(0.8) * (0.8 + torch.rand(len(x), 1, device=x.device)).floor_()


def attend(x, p):
    tokens = x.view(-1, 1, 4, 2)
    return F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=p).view_as(x)


DROPOUTS = {
    "default": F.dropout,
    "forced": lambda x: F.dropout1d(x[..., None], 0.2, True)[..., 0],
    "attention": lambda x: attend(x, 0.2),
    "bernoulli": lambda x: x * torch.bernoulli(torch.full_like(x, 0.8)) / 0.8,
    "distribution": lambda x: x * torch.distributions.Bernoulli(0.8).sample(x.shape).to(x.device),
    "channels": lambda x: x * x.new_empty(1, 8).bernoulli_(0.8).div_(0.8),
    "unscaled": lambda x: x * (torch.rand_like(x) > 0.2).float(),
    "filled": lambda x: x.masked_fill(torch.rand(x.shape, device=x.device) < 0.2, 0.0),
    "chosen": lambda x: torch.where(
        torch.rand(x.shape, device=x.device) < 0.8, x / 0.8, torch.zeros_like(x)
    ),
    "gaussian": lambda x: x * (1 + 0.3 * torch.randn_like(x)),
    "numpy": lambda x: (
        x * torch.from_numpy(np.random.binomial(1, 0.8, x.shape)).float().to(x.device) / 0.8
    ),
    "numpy, copied": lambda x: x * (torch.tensor(np.random.rand(*x.shape), device=x.device) > 0.2),
    "locked": lambda x: x * (x.new_empty(1, 8).bernoulli_(0.8) / 0.8).expand_as(x),
    "locked, unscaled": lambda x: x * x.new_empty(1, 8).bernoulli_(0.8).expand(x.shape),
    "cast like the data": lambda x: x * (torch.rand_like(x) > 0.2).type_as(x),
    "moved to the data": lambda x: x * (torch.rand(x.shape) > 0.2).to(x) / 0.8,
    "shaped like the data": lambda x: (
        x * (torch.rand(x.numel(), device=x.device) > 0.2).reshape_as(x)
    ),
    "drop-path": drop_path,
    "built on the spot": lambda x: nn.Dropout(0.2)(x),
}


def always(drop):
    return around(Apply(lambda x, training: drop(x)))


def only_in_training(drop):
    return around(Apply(lambda x, training: drop(x) if training else x))


@pytest.mark.parametrize("form", DROPOUTS)
def test_dropout_of_any_form_is_named(form):
    found = assert_named(RULE, lambda: Job(always(DROPOUTS[form])), where="net.1", max_epochs=1)
    assert "test_random_in_eval.py" in found.message or form == "default"


def test_every_form_is_sound_when_it_follows_the_mode():
    def net():
        return around(*(only_in_training(drop)[1] for drop in DROPOUTS.values()))

    assert_sound(lambda: Job(net()), gradient_clip_val=1.0)


class Listed(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.layers = container([nn.Dropout(0.2)])

    def forward(self, inputs):
        return self.layers[0](inputs)


@pytest.mark.parametrize("kind", [Job, ScoresByHand])
def test_a_layer_in_a_plain_list(kind):
    assert_named(RULE, lambda: kind(around(Listed(list))), where="unregistered Dropout")
    assert_sound(lambda: kind(around(Listed(nn.ModuleList))))


@pytest.mark.parametrize("form", ["default", "drop-path"])
@pytest.mark.parametrize("kind", [Job, ScoresByHand])
def test_dropout_that_begins_late(kind, form):
    def build():
        job = kind(always(lambda x: DROPOUTS[form](x) if job.current_epoch == 2 else x))
        return job

    assert assert_named(RULE, build).step == 24


class Skips(nn.Module):
    def __init__(self, draw, faulty):
        super().__init__()
        self.layer, self.draw, self.faulty = nn.Linear(8, 8), draw, faulty

    def forward(self, inputs):
        if (self.training or self.faulty) and self.draw() < 0.5:
            return inputs
        return inputs + self.layer(inputs)


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand(1).item()])
def test_a_block_that_skips_itself(draw):
    assert_named(RULE, lambda: Job(around(Skips(draw, faulty=True))), where="Stochastic depth")
    assert_sound(lambda: Job(around(Skips(draw, faulty=False))))


def test_a_test_run_is_watched():
    class Tested(Job):
        def test_step(self, batch, batch_idx):
            self.log("loss", self.net[2](F.dropout(self.net[0](batch[0]))).mean())

        def run(self, trainer):
            trainer.test(self, self.val_dataloader(), verbose=False)

    assert_named(RULE, lambda: Tested(around(nn.ReLU())), where="testing")


def test_ignoring_the_layer():
    guard = Guard(select=RULE, ignore=f"{RULE}:net.1")
    run_job(lambda: Job(always(F.dropout)), guard, max_epochs=1)
    assert not guard.findings


def masked_tokens(x):
    mask = (torch.rand(len(x), 1, device=x.device) < 0.3).float()
    return x * (1 - mask) + mask * torch.linspace(0, 1, 8, device=x.device)


SAMPLING = {
    "guidance, expanded": lambda x: (
        x * (torch.rand(len(x), 1, device=x.device) > 0.2).expand_as(x).float()
    ),
    "guidance, repeated": lambda x: x.masked_fill(
        (torch.rand(len(x), 1, device=x.device) < 0.2).repeat(1, 8), 0
    ),
    "vae": lambda x: x + torch.randn_like(x) * (0.5 * x).exp().clamp(max=1),
    "binary units": lambda x: x * torch.bernoulli(x.sigmoid().detach()),
    "guidance": lambda x: x * (torch.rand(len(x), 1, device=x.device) > 0.1),
    "scaled embeddings": lambda x: x * 2 * (torch.rand(len(x), 1, device=x.device) > 0.1) / 2,
    "signs": lambda x: x * (torch.bernoulli(torch.full_like(x, 0.5)) * 2 - 1),
    "diffusion": lambda x: (
        (t := torch.rand(len(x), 1, device=x.device)) * x + (1 - t) * torch.randn_like(x)
    ),
    "masked tokens": masked_tokens,
    "no rate": lambda x: attend(F.dropout(x, 0.0), 0.0),
}


@pytest.mark.parametrize("kind", [Job, ScoresByHand])
def test_sampling_by_design_stays_quiet(kind):
    def net():
        return around(*(always(sample)[1] for sample in SAMPLING.values()))

    assert RULE not in {finding.rule for finding in assert_sound(lambda: kind(net()))}


@pytest.mark.parametrize("corrupt", [F.dropout, DROPOUTS["unscaled"], DROPOUTS["bernoulli"]])
def test_a_denoising_autoencoder_stays_quiet(corrupt):
    class Denoises(Job):
        def loss(self, batch):
            return F.mse_loss(self(corrupt(batch[0].view(-1, 4))), batch[0])

    assert_sound(lambda: Denoises(nn.Linear(4, 4)), max_epochs=1)


def test_dropout_that_only_the_last_batches_reach_is_named():
    class SortedByLength(Job):
        def validation_step(self, batch, batch_idx):
            hidden = self.net[:2](batch[0])
            hidden = F.dropout(hidden) if batch_idx > 4 else hidden
            self.log("val_loss", F.cross_entropy(self.net[2:](hidden), batch[1]))

        def val_dataloader(self):
            return DataLoader(blobs(64, seed=1), batch_size=8)

    assert_named(RULE, SortedByLength)


def test_monte_carlo_dropout_is_a_hint():
    class Samples(Job):
        def validation_step(self, batch, batch_idx):
            self.log("spread", torch.stack([self(batch[0]) for _ in range(4)]).std())

    assert RULE in {finding.rule for finding in assert_sound(lambda: Samples(always(F.dropout)))}


def test_a_transformer_scores_the_same_in_a_loop_that_is_traced():
    def build():
        block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        return ScoresByHand(around(nn.Unflatten(1, (2, 4)), block, nn.Flatten()))

    guarded, _ = run_job(build, Guard(select=RULE), max_epochs=1)
    assert torch.equal(guarded.score, run_job(build, max_epochs=1)[0].score)


def test_an_exception_in_a_traced_loop_leaves_no_function_mode():
    def build():
        return ScoresByHand(around(Apply(lambda x, training: x if training else x[99])))

    with pytest.raises(IndexError):
        run_job(build, Guard(select=RULE))
    assert _get_current_function_mode() is None


def test_a_copy_that_is_scored_in_train_mode_is_one_finding():
    class Averaged(Job):
        def __init__(self):
            super().__init__()
            self.copies = [copy.deepcopy(self.net).requires_grad_(False)]

        def on_fit_start(self):
            self.copies[0].to(self.device)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.cross_entropy(self.copies[0](batch[0]), batch[1]))

    assert [finding.rule for finding in findings_of(Averaged)] == ["train-mode-in-eval"]


def test_masking_the_batch_after_a_first_pass_stays_quiet():
    class Imputes(Job):
        def validation_step(self, batch, batch_idx):
            whole = self(batch[0])
            hints = batch[0] * (torch.rand(batch[0].shape) < 0.9).type_as(batch[0])
            self.log("val_loss", (self(hints) - whole).square().mean())

    assert_sound(Imputes)


def test_dropout_on_the_batch_for_a_second_branch_is_named():
    class Decomposes(Job):
        def forward(self, inputs):
            first = self.net(inputs)
            return first + self.net(F.dropout(inputs)) + self.net(inputs - first[:, :1])

    assert_named(RULE, Decomposes)


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("distance", [F.mse_loss, lambda a, b: (a - b).square().mean()])
def test_denoising_after_a_clean_pass_stays_quiet(distance, scales):
    class Denoises(Job):
        def __init__(self):
            super().__init__(nn.Linear(4, 4))

        def loss(self, batch):
            clean = batch[0] / 2 if scales else batch[0]
            return distance(self(clean), clean) + distance(self(F.dropout(clean, 0.3)), clean)

    assert_sound(Denoises)


def test_a_residual_that_goes_on_into_a_layer_is_no_denoising_loss():
    class Stacked(Job):
        def __init__(self):
            super().__init__()
            self.backcast = nn.Linear(4, 4)

        def forward(self, inputs):
            explained = self.backcast(inputs)
            return self.net(F.dropout(inputs)) + self.net(inputs - explained)

    assert_named(RULE, Stacked)

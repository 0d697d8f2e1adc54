"""The guard stays quiet, changes nothing and still finds mistakes, however a job is set up."""

from functools import partial

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, ReduceLROnPlateau
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

from lit_guide import ClassificationModule, GuideDataModule, RegressionModule
from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, assert_named, assert_sound
from tests.helpers import blobs, mlp, quiet_trainer

pytestmark = [
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore:Found .* in eval mode"),
]
compiled = partial(torch.compile, backend="aot_eager")


def with_options(build):
    return type("WithOptions", (Job,), {"trainer_options": lambda self: build()})


class CompiledPart(Job):
    def __init__(self):
        super().__init__(compiled(mlp(dropout=0.2)))


class CompiledInPlace(Job):
    def __init__(self):
        super().__init__()
        self.compile(backend="aot_eager")


class CompiledFunction(Job):
    def __init__(self):
        super().__init__()
        self.loss = compiled(self.loss)


class Checkpointed(Job):
    def forward(self, inputs):
        return checkpoint(self.net, inputs, use_reentrant=False)


class Lazy(Job):
    def __init__(self):
        super().__init__(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3)))

    def trainer_options(self):
        return {"num_sanity_val_steps": 0}


class Tied(Job):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), mlp()))
        self.net[2].weight = self.net[0].weight


class Sparse(Job):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 3, sparse=True)

    def forward(self, inputs):
        return self.net(inputs) + self.table((inputs[:, 0] > 0).long())


class FrozenTransformer(Job):
    """In eval mode the layer takes a fast path, which an observer can turn off by mistake."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder.eval().requires_grad_(False)

    def forward(self, inputs):
        with torch.no_grad():
            features = self.encoder(torch.stack([inputs, inputs.flip(1)], dim=1)).mean(1)
        return self.net(features)


class Nested(Job):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return {"data": [{"x": batch[0]}, batch[1]], "names": ["a"] * 8, "nothing": None}

    def loss(self, batch):
        return super().loss((batch["data"][0]["x"], batch["data"][1]))


class SeveralLoaders(Job):
    def train_dataloader(self):
        return [DataLoader(blobs(64, seed=seed), 8, shuffle=True) for seed in (0, 3)]

    def val_dataloader(self):
        return [DataLoader(blobs(32, seed=seed), 8) for seed in (1, 2)]

    def training_step(self, batch, batch_idx):
        return sum(map(self.loss, batch))


class Stream(IterableDataset):
    def __iter__(self):
        samples = blobs(64)
        return (samples[index] for index in torch.randperm(64))


class Streamed(Job):
    def train_dataloader(self):
        return DataLoader(Stream(), 8)


class TwoOptimizers(Job):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[index].parameters()) for index in (0, 3)]

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()


class Repeated(Job):
    def run(self, trainer):
        for epochs in (2, 4):
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(self)
            trainer.validate(self, verbose=False)
            trainer.test(self, self.val_dataloader(), verbose=False)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))


class Tuned(Job):
    lr = 0.05

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)

    def run(self, trainer):
        Tuner(trainer).lr_find(self, num_training=16, update_attr=False)
        trainer.fit(self)


def fp16():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]}


OPTIONS = {
    "bf16": lambda: {"precision": "bf16-mixed"},
    "bf16-true": lambda: {"precision": "bf16-true"},
    "fp16": fp16,
    "double": lambda: {"precision": "64-true"},
    "accumulated": lambda: {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5},
    "mid-epoch-validation": lambda: {"val_check_interval": 3},
    "averaged": lambda: {"callbacks": [stock.WeightAveraging()]},
    "swa": lambda: {"callbacks": [stock.StochasticWeightAveraging(0.01, 1)]},
}
JOBS = {
    **{name: with_options(build) for name, build in OPTIONS.items()},
    **{
        job.__name__: job
        for job in Job.__subclasses__()
        if job.__module__ == __name__ and job.__name__ != "WithOptions"
    },
}


@pytest.mark.parametrize("name", JOBS)
def test_a_sound_job_draws_no_warning_and_trains_bit_for_bit(name):
    assert_sound(JOBS[name])


@pytest.mark.parametrize("name", [name for name in JOBS if name not in ("swa", "Tuned")])
def test_gradients_that_are_never_cleared_are_named(name):
    class Uncleared(JOBS[name]):
        def on_train_start(self):
            for optimizer in self.trainer.optimizers:
                optimizer.zero_grad = lambda *args, **kwargs: None

        def on_validation_model_zero_grad(self):
            pass

        def optimizer_zero_grad(self, *args):
            pass

        def optimizers(self):
            optimizers = super().optimizers()
            for optimizer in optimizers:
                optimizer.zero_grad = lambda: None
            return optimizers

    assert_named("stale-gradients", Uncleared)


def test_the_older_namespace_is_checked_too():
    members = {k: v for k, v in vars(Job).items() if callable(v) and k != "__init__"}
    module = type("Old", (pytorch_lightning.LightningModule,), members)()
    module.net = nn.Sequential(mlp(), nn.Softmax(1))
    guard = Guard()
    quiet_trainer(pytorch_lightning, callbacks=[guard], max_epochs=3).fit(module)
    assert [finding.rule for finding in guard.findings] == ["loss-input"]


def test_the_closing_summary_names_what_a_compiled_step_hides(capsys):
    assert_sound(CompiledFunction)
    assert "Not fully checked, because the training step is compiled:" in capsys.readouterr().out


@pytest.mark.on_cpu
def test_the_closing_summary_names_what_sharding_hides(capsys):
    from lightning.pytorch.strategies import SingleDeviceStrategy

    # The real one needs a GPU.
    quiet_trainer(
        strategy=type("FSDPStrategy", (SingleDeviceStrategy,), {})(), callbacks=[Guard()]
    ).fit(Job())
    assert "because the strategy shards the model:" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("module_options", "data_options"),
    [
        ({}, {}),
        ({"accumulate": 3, "precision": "bf16-mixed"}, {"drop_last": True, "num_workers": 2}),
        ({"scheduler": partial(OneCycleLR, max_lr=0.1)}, {"sample_weights": [1, 9] * 40}),
        ({"scheduler": partial(CosineAnnealingLR, T_max=3), "warmup_steps": 10}, {}),
        ({"scheduler": ReduceLROnPlateau, "monitor": "val_accuracy"}, {}),
        ({"compile": "aot_eager"}, {"train_transform": lambda x: x + torch.randn(4) / 9}),
    ],
)
def test_the_bases_draw_no_finding(module_options, data_options):
    guard = Guard()
    trainer = quiet_trainer(callbacks=[guard], max_epochs=3, enable_checkpointing=True)
    held_out = {"test": blobs(20, seed=1), "predict": blobs(20, seed=2)}
    data = GuideDataModule(blobs(80), **held_out, batch_size=8, **data_options)
    module = ClassificationModule(mlp(dropout=0.2).eval(), 3, seed=0, **module_options)
    trainer.fit(module, data)
    trainer.test(module, data, ckpt_path="best")
    trainer.predict(module, data)
    quiet_trainer(callbacks=[guard], max_epochs=3).fit(RegressionModule(mlp(outputs=1)), data)
    assert guard.findings == []

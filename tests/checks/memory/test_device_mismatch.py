"""The rule device-mismatch. The meta device stands in for a GPU."""

from functools import partial
from operator import methodcaller
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, Metric

from lit_guide import ClassificationModule, GuideDataModule
from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, assert_sound, run_job
from tests.helpers import blobs, quiet_trainer


class Meets(Job):
    """Passes its inputs through `use(job, inputs)`."""

    MEAN = torch.zeros(4, device="meta")
    LIMITS = (torch.zeros(4, device="meta"), torch.ones(4, device="meta"))

    def __init__(self, use, device="meta"):
        super().__init__()
        self.use, self.other_device = use, device
        self.unused = torch.ones(4, device=device)
        self.scale = torch.ones(4, device=device)
        self.tables = {"shift": [torch.ones(4, device=device)]}
        self.helpers = [nn.LayerNorm(4, device=device).requires_grad_(False)]

    def forward(self, inputs):
        return self.net(self.use(self, inputs))


def failure(build, **options):
    guard = Guard()
    with pytest.raises(RuntimeError) as raised:
        run_job(build, guard, **options)
    assert type(raised.value) is RuntimeError
    assert not guard.failed_checks
    return str(raised.value), [f for f in guard.findings if f.rule == "device-mismatch"]


def add_noise(job, x):
    noise = torch.zeros(4, device=job.other_device)
    return x + noise


def add_noise_beside_a_constant(job, x):
    noise = torch.zeros(job.MEAN.shape, device=job.other_device)
    return x + noise


def use_a_slice(job, x):
    part = job.scale[:1]
    return x * part


def use_a_view_of_a_constant(job, x):
    row = job.MEAN.view(1, 4)
    doubled, _ = 2 * row, None
    return x - doubled


def add_noise_beside_an_attribute(job, x):
    scale = job.scale.neg()
    noise = torch.zeros(len(scale), device=job.other_device)
    return x + noise


FAULTS = [
    ("scale", "register_buffer", lambda job, x: x * job.scale),
    ("scale", "register_buffer", use_a_slice),
    ("tables['shift'][0]", "register_buffer", lambda job, x: x + job.tables["shift"][0]),
    ("helpers[0].", "ModuleList", lambda job, x: job.helpers[0](x)),
    ("MEAN", "register_buffer", lambda job, x: x - job.MEAN),
    ("MEAN", "register_buffer", use_a_view_of_a_constant),
    ("LIMITS[1]", "register_buffer", lambda job, x: x - job.LIMITS[1]),
    ("noise", "device=x.device", add_noise),
    ("noise", "device=x.device", add_noise_beside_an_attribute),
    ("noise", "device=x.device", add_noise_beside_a_constant),
    ("test_device", "device=x.device", lambda job, x: x + torch.ones(4, device="meta")),
]


@pytest.mark.parametrize(("name", "fix", "use"), FAULTS)
def test_torchs_error_gains_the_name_and_the_fix(name, fix, use):
    text, (finding,) = failure(lambda: Meets(use))
    assert finding.where.startswith(name)
    assert "device" in text.splitlines()[0]
    assert name in text
    assert fix in text


def test_an_inherited_constant_is_named():
    _, (finding,) = failure(lambda: type("Heir", (Meets,), {})(lambda job, x: x - job.MEAN))
    assert finding.where == "MEAN"


def test_a_callbacks_tensor_is_named_late_in_the_run():
    class Tally(pl.Callback):
        total = None

        def on_train_epoch_start(self, trainer, module):
            self.total = torch.zeros(4, device="meta" if trainer.current_epoch else module.device)

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.total = batch[0].sum(0) + self.total

    assert "Tally.total is on meta" in failure(Job, callbacks=[Tally()])[0]


class Total(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros(4, device="meta"))

    def update(self, inputs):
        self.total = inputs.sum(0) + self.total

    def compute(self):
        return self.total


@pytest.mark.parametrize(
    ("holder", "where", "fix"),
    [
        ("callback", "Scorer.scores['train']", ".to(pl_module.device)"),
        ("dict", "scores['train']", "nn.ModuleDict"),
        ("ModuleDict", "scores.total", ".to(self.device)"),
    ],
)
def test_a_metric_is_named_as_a_whole_with_the_fix_for_its_place(holder, where, fix):
    class Scorer(pl.Callback):
        def on_train_start(self, trainer, module):
            scores = {"train": Total()}
            if holder == "ModuleDict":
                scores = nn.ModuleDict({"total": Total()})
            (self if holder == "callback" else module).scores = scores

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            (metric,) = (self if holder == "callback" else module).scores.values()
            metric.update(batch[0])

        def on_exception(self, trainer, module, exception):
            # Lightning would go on to move it off the meta device, which fails.
            module.scores = None

    _, (finding,) = failure(Job, callbacks=[Scorer()])
    assert finding.where == where
    assert fix in finding.fix


def test_a_plain_tensor_in_a_metric_is_named_itself():
    class Weighted(MeanMetric):
        def __init__(self):
            super().__init__()
            self.weights = torch.ones(4, device="meta")

        def update(self, inputs):
            super().update(inputs * self.weights)

    def build():
        job = Meets(lambda job, x: job.score.update(x))
        job.score = Weighted()
        return job

    _, (finding,) = failure(build)
    assert finding.where == "score.weights"
    assert "register_buffer" in finding.fix


@pytest.mark.parametrize("sanity_batches", [0, 2])
def test_a_part_of_the_batch_that_lightning_left_behind_is_named(sanity_batches):
    class Boxed(Job):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return SimpleNamespace(mask=torch.ones(8, 4, device="meta"), tensors=batch)

        def loss(self, batch):
            inputs, labels = (part.to(self.device) for part in batch.tensors)
            return super().loss((inputs * batch.mask, labels))

    _, (finding,) = failure(Boxed, num_sanity_val_steps=sanity_batches)
    assert finding.where == "batch.mask"
    assert "transfer_batch_to_device" in finding.fix


@pytest.mark.parametrize("hook", ["on_after_batch_transfer", "training_step"])
def test_a_tensor_that_is_added_to_the_moved_batch_is_not_blamed_on_its_class(hook):
    class Masks(Job):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            device = "meta" if hook == "on_after_batch_transfer" else self.device
            return {"inputs": batch[0], "mask": torch.ones(8, 4, device=device)}

        def training_step(self, batch, batch_idx):
            if hook == "training_step":
                batch["mask"] = torch.ones(8, 4, device="meta")
            return self(batch["inputs"] * batch["mask"]).sum()

    _, (finding,) = failure(Masks, limit_val_batches=0)
    assert finding.where == "batch['mask']"
    assert "device=x.device" in finding.fix


def test_a_batch_is_not_blamed_on_its_class_before_it_has_been_moved():
    class Early(Job):
        def val_dataloader(self):
            return DataLoader([torch.ones(8, 4, device="meta")], batch_size=None)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch * self.net[0].weight

    _, (finding,) = failure(Early)
    assert finding.where == "batch"
    assert ".to(x.device)" in finding.fix


def test_where_no_code_is_the_users_the_line_is_torchs_and_not_the_guards():
    # Like a GPU's kernel, and unlike the meta device, these raise without a Python frame.
    network = nn.Sequential(nn.Linear(4, 3), nn.Identity(), nn.Identity())
    network[1].forward = methodcaller("new_zeros", ())
    network[2].forward = partial(torch._assert_async, assert_msg="Expected on the same device")
    trainer = quiet_trainer(callbacks=[Guard()])
    with pytest.raises(RuntimeError, match=r"They met at module\.py:\d+, in inner"):
        trainer.fit(ClassificationModule(network, 3), GuideDataModule(blobs(), batch_size=8))


def raising(message):
    def kernel(*tensors):
        raise RuntimeError(message)

    return kernel


@pytest.mark.parametrize(
    "message",
    [
        "Expected all tensors to be on the same device, but found at least two devices, cuda:0 "
        "and cpu!",
        "Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) "
        "should be the same",
        "indices should be either on cpu or on the same device as the indexed tensor (cpu)",
        "Placeholder storage has not been allocated on MPS device!",
        "Tensor for argument #2 'mat1' is on CPU, but expected it to be on GPU",
    ],
)
def test_the_messages_of_cuda_and_mps_are_recognised(message):
    kernel = raising(message)
    text, (finding,) = failure(lambda: Meets(lambda job, x: kernel(x, job.scale)))
    assert text.startswith(message)
    assert finding.where == "scale"


# Nothing can leave the meta device, so the moves below go to it.
OTHER_DEVICE = "meta"
refuse = raising("Expected all tensors to be on the same device")


def meet_noise_after_a_move(job, x):
    noise = torch.zeros(4, device="meta")
    return refuse(job.scale.to(OTHER_DEVICE), noise)


@pytest.mark.parametrize(
    ("where", "use"),
    [
        ("MEAN", lambda job, x: refuse(job.scale.to(OTHER_DEVICE), job.MEAN)),
        ("scale", lambda job, x: refuse(job.MEAN.view(1, 4).to(device=OTHER_DEVICE), job.scale)),
        ("LIMITS[1]", lambda job, x: refuse(job.LIMITS[0].to(OTHER_DEVICE), job.LIMITS[1])),
        ("noise", meet_noise_after_a_move),
        ("scale", lambda job, x: refuse(job.scale.to(x.dtype), x.to(job.device))),
        ("scale", lambda job, x: refuse(x, job.scale).to(job.device)),
        ("test_device", lambda job, x: refuse(x, torch.zeros(job.MEAN.shape))),
    ],
)
def test_a_tensor_that_the_line_moves_or_only_measures_is_not_blamed(where, use):
    _, (finding,) = failure(lambda: Meets(use))
    assert finding.where.startswith(where)


@pytest.mark.parametrize("kinds", [("torch", "torch.cuda"), ("torch.cuda", "torch")])
def test_a_convolution_that_names_two_devices_needs_no_tensor_as_proof(kinds):
    message = "Input type ({}.FloatTensor) and weight type ({}.FloatTensor) should be the same"
    kernel = raising(message.format(*kinds))
    _, (finding,) = failure(lambda: Meets(lambda job, x: kernel(x)))
    assert finding.where.startswith("test_device_mismatch.py")


@pytest.mark.parametrize(
    "message",
    [
        "shapes differ",
        "Input type (double) and bias type (float) should be the same",
        "Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor) "
        "should be the same",
    ],
)
def test_other_errors_are_left_alone(message):
    kernel = raising(message)
    assert failure(lambda: Meets(lambda job, x: kernel(x))) == (message, [])


def test_tensors_that_never_meet_the_models_are_quiet():
    assert_sound(lambda: Meets(lambda job, x: x))

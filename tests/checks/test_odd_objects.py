"""What a job holds or calls must not break a check, nor hide a mistake beside it."""

import gc
import threading
import weakref

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, assert_named, assert_sound, findings_of, run_job
from tests.helpers import blobs

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(torch.jit|quantiz).* deprecated"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]


def backbone():
    layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Tanh())
    return layers.eval().requires_grad_(False)


EXPORTS = {
    "scripted": lambda: torch.jit.script(backbone()),
    "traced": lambda: torch.jit.trace(backbone(), torch.ones(8, 4)),
    # It has no `training`, so Lightning accepts it only where it isn't registered.
    "frozen": lambda: torch.jit.freeze(torch.jit.script(backbone())),
    "quantized": lambda: torch.ao.quantization.quantize_dynamic(backbone(), {nn.Linear}),
}
IMMOVABLE = dict.fromkeys(["frozen", "quantized"], pytest.mark.on_cpu)
exports = pytest.mark.parametrize(
    "export", [pytest.param(name, marks=IMMOVABLE.get(name, ())) for name in EXPORTS]
)


class WithBackbone(Job):
    def __init__(self, export, finish=lambda scores: scores):
        super().__init__()
        self.held, self.finish = [EXPORTS[export]()], finish
        if export != "frozen":
            self.backbone = self.held[0]

    def loss(self, batch):
        features = self.held[0](batch[0])
        scores = self(features)
        self.held[0](features)
        return F.cross_entropy(self.finish(scores), batch[1])

    def on_train_epoch_end(self):
        self.level = float(self.held[0](torch.ones(8, 4, device=self.device)).mean())


@exports
def test_an_exported_backbone_draws_no_warning(export):
    assert all(f.severity == "hint" for f in findings_of(lambda: WithBackbone(export)))


@exports
def test_a_mistake_behind_an_exported_backbone_is_named(export):
    assert_named("loss-input", lambda: WithBackbone(export, lambda scores: scores.softmax(1)))


class LazyProxy:
    @property
    def __class__(self):
        raise RuntimeError("This would load what it stands for.")


class Config:
    def __init__(self, entries):
        self.__dict__.update(entries)


class Strict:
    __slots__ = ()

    def __getattr__(self, name):
        raise KeyError(name)


VALUES = {
    "weak proxy": weakref.proxy,
    "dead weak proxy": lambda job: weakref.proxy(nn.Linear(2, 2)),
    "lazy proxy": lambda job: LazyProxy(),
    "numbers as field names": lambda job: Config({0: "cat", "rate": 0.1}),
    "lookups that raise": lambda job: Strict(),
    "huge integer": lambda job: 10**400,
    "nested tensor": lambda job: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "lazy buffer": lambda job: nn.parameter.UninitializedBuffer(),
}


class Rows(Dataset):
    def __init__(self):
        self.rows = blobs(64)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Holder(pl.Callback):
    pass


class MixesAndHolds(Job):
    def __init__(self, make):
        super().__init__()
        self.rows, self.holder = Rows(), Holder()
        for owner in (self, self.net, self.rows, self.holder):
            vars(owner).update(odd=make(self), odds=[make(self)], by_name={"odd": make(self)})

    def forward(self, inputs):
        return self.net(inputs - inputs.mean(0))

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=8, shuffle=True)

    def trainer_options(self):
        return {"callbacks": [self.holder]}


@pytest.mark.parametrize("value", VALUES)
def test_an_odd_attribute_changes_no_verdict(value):
    findings = findings_of(lambda: MixesAndHolds(VALUES[value]))

    assert [f.rule for f in findings if f.severity != "hint"] == ["batch-mixing"]


def test_numbers_among_a_modules_attribute_names_break_no_check():
    def build():
        job = Job()
        vars(job).update({0: ["cat"], 1: 0.5})
        return job

    assert findings_of(build) == []


@pytest.mark.parametrize("value", VALUES)
def test_a_stream_that_drops_samples_is_named_whatever_it_holds(value):
    class Stream(IterableDataset):
        def __init__(self, job):
            self.rows, self.odd = blobs(30, seed=1), VALUES[value](job)

        def __iter__(self):
            return iter(self.rows)

    class Drops(Job):
        def val_dataloader(self):
            return DataLoader(Stream(self), batch_size=8, drop_last=True)

    assert [finding.rule for finding in findings_of(Drops)] == ["dropped-eval-samples"]


class WithoutPop(dict):
    pop = None


@pytest.mark.parametrize("kind", [dict, WithoutPop])
def test_keys_and_their_order_are_put_back_after_a_side_pass(kind):
    class Rotates(Job):
        def __init__(self):
            super().__init__()
            self.scales, self.calls = Config({"a": 1.0, "b": 1.1, "c": 1.2}), kind()

        def forward(self, inputs):
            name, scale = next(iter(vars(self.scales).items()))
            delattr(self.scales, name)
            setattr(self.scales, name, scale)
            self.calls[len(self.calls)] = name
            return self.net(inputs) * (scale + len(self.calls) / 100)

    assert_sound(Rotates)


def test_a_threads_own_state_is_put_back_after_a_side_pass():
    class Counts(Job):
        def __init__(self):
            super().__init__()
            self.local = threading.local()
            self.local.calls = 0

        def forward(self, inputs):
            self.local.calls += 1
            return self.net(inputs) * (1 + self.local.calls / 100)

    assert_sound(Counts)


def test_a_quantizable_addition_does_not_pass_for_a_frozen_layer():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.dropout = nn.Linear(4, 4), nn.Dropout(0.3).eval()
            self.skip = torch.ao.nn.quantized.FloatFunctional()

        def forward(self, inputs):
            return self.skip.add(inputs, self.dropout(self.linear(inputs)))

    assert_named("eval-mode-in-train", lambda: Job(nn.Sequential(Residual(), nn.Linear(4, 3))))


class Packed(Job):
    """Its batches are packed as they are collated."""

    def __init__(self, ruined_at=None):
        super().__init__(nn.GRU(1, 3))
        self.ruined_at = ruined_at

    def forward(self, inputs):
        if self.global_step == self.ruined_at:
            self.net.bias_hh_l0.data.fill_(-torch.inf)
        return self.net(inputs)[1][0]

    def train_dataloader(self):
        return DataLoader(blobs(64), batch_size=8, shuffle=True, collate_fn=packed)

    def val_dataloader(self):
        return DataLoader(blobs(32, seed=1), batch_size=8, collate_fn=packed)


def packed(samples):
    inputs, labels = zip(*samples, strict=True)
    return pack_sequence([row[:, None] for row in inputs]), torch.stack(labels)


def test_a_packed_batch_is_sound():
    assert_sound(Packed)


def test_a_packed_batch_is_replayed_to_find_where_a_nan_began():
    assert_named("non-finite", lambda: Packed(ruined_at=5), where="net (GRU)")


def test_a_replaced_attribute_is_freed_without_the_cycle_collector():
    alive, counts = weakref.WeakSet(), []

    class KeepsLast(Job):
        def training_step(self, batch, batch_idx):
            self.last = self(batch[0]).detach()
            alive.add(self.last)
            counts.append(len(alive))
            return self.loss(batch)

    gc.disable()
    try:
        run_job(KeepsLast, Guard(), max_epochs=6)
    finally:
        gc.enable()

    assert max(counts) == 1

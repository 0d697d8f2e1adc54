"""The rule stray-tensor: each fault beside its sound twin, and what must stay quiet."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.checks.jobs import Job, assert_named, assert_sound, findings_of
from tests.helpers import mlp, quiet_trainer

RULE = "stray-tensor"


class Uses(Job):
    """Passes its inputs through `use(job, inputs)`."""

    def __init__(self, use, registered=False):
        super().__init__()
        self.use = use
        if registered:
            self.register_buffer("table", torch.ones(16, 4))
        else:
            self.table = torch.ones(16, 4)

    def forward(self, inputs):
        return self.net(self.use(self, inputs))


def carry(job, x):
    centred = x - job.table[0]
    if job.training:
        job.table = 0.9 * job.table + 0.1 * x.mean(0)
    return centred


FAULTS = {
    "slice": lambda job, x: x + job.table[: len(x)],
    "cast only": lambda job, x: x * job.table[0].to(x.dtype),
    "late": lambda job, x: x * job.table[0] if job.current_epoch == 2 else x,
    "running state": carry,
}


@pytest.mark.parametrize("kind", FAULTS)
def test_an_attribute_is_named_unless_it_is_a_buffer(kind):
    assert_named(RULE, lambda: Uses(FAULTS[kind]), where="table", accelerator="cpu")
    assert_sound(lambda: Uses(FAULTS[kind], registered=True))


@pytest.mark.on_cpu
def test_class_weights_that_feed_only_the_loss_are_named():
    class Weighted(Job):
        def __init__(self):
            super().__init__()
            self.settings = {"weights": [torch.tensor([1.0, 2.0, 3.0])]}

        def loss(self, batch):
            weight = self.settings["weights"][0]
            return nn.functional.cross_entropy(self(batch[0]), batch[1], weight=weight)

    assert_named(RULE, Weighted, where="settings['weights'][0]")


@pytest.mark.on_cpu
def test_a_constant_of_the_class_is_named():
    class Shifted(Job):
        MEAN = torch.ones(4)

        def forward(self, inputs):
            return self.net(inputs - self.MEAN)

    assert_named(RULE, Shifted, where="MEAN")


@pytest.mark.on_cpu
def test_a_constant_in_a_tuple_of_the_class_is_named():
    class Shifted(Job):
        STATISTICS = (torch.ones(4), torch.ones(4))

        def forward(self, inputs):
            return self.net(inputs - self.STATISTICS[0])

    assert_named(RULE, Shifted, where="STATISTICS[0]")


def test_a_cache_of_the_class_is_quiet_also_in_its_second_model():
    def forward(self, inputs):
        return self.net(inputs - self.centers.setdefault("first", inputs.mean(0)))

    cached = type("Cached", (Job,), {"centers": {}, "forward": forward})
    for _ in range(2):
        assert RULE not in {finding.rule for finding in findings_of(cached)}


def test_a_learned_tensor_in_many_layers_is_one_finding():
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.ones(4, requires_grad=True)

        def forward(self, x):
            return x * self.gain.to(x.device)

    finding = assert_named(RULE, lambda: Job(nn.Sequential(Gain(), Gain(), mlp())))
    assert finding.where == "net.0.gain"
    assert "net.1.gain" in finding.message
    assert "nn.Parameter" in finding.fix


def test_a_constant_made_in_a_hook_is_named_unless_it_gets_a_device():
    class Makes(Uses):
        def on_fit_start(self):
            self.table = torch.ones(16, 4)

    class Places(Uses):
        def on_fit_start(self):
            self.table = self.table.to(self.device)

    assert_named(RULE, lambda: Makes(FAULTS["slice"]), where="table", accelerator="cpu")
    assert_sound(lambda: Places(FAULTS["slice"]))


def replace_first(job, x):
    job.table = x * 2
    return job.table


def count_for_logging(job, x):
    job.table += x.mean()
    return x


QUIET = {
    "moved": lambda job, x: x * job.table.to(x.device)[0],
    "slice moved": lambda job, x: x + (2 * job.table[: len(x)]).type_as(x),
    "replaced": replace_first,
    "filled": lambda job, x: job.table[: len(x)].copy_(x).clone(),
    "zeroed": lambda job, x: x + job.table.data.zero_()[0],
    "logged": count_for_logging,
}
# These fail on a GPU, and a move would excuse them for another reason.
UNMOVED = dict.fromkeys(["filled", "zeroed", "logged"], pytest.mark.on_cpu)


@pytest.mark.parametrize("kind", [pytest.param(k, marks=UNMOVED.get(k, ())) for k in QUIET])
def test_constants_moved_at_use_and_scratch_are_quiet(kind):
    assert_sound(lambda: Uses(QUIET[kind]))


def test_state_that_an_earlier_fit_left_is_quiet():
    class Carries(Job):
        previous = None

        def training_step(self, batch, batch_idx):
            inputs = batch[0] if self.previous is None else batch[0] + 0.1 * self.previous
            self.previous = batch[0].mean(0)
            return self.loss((inputs, batch[1]))

        def run(self, trainer):
            trainer.fit(self)
            quiet_trainer(callbacks=trainer.callbacks).fit(self)

    assert_sound(Carries)


def test_weights_that_a_hook_recomputes_are_quiet():
    assert_sound(lambda: Job(nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), mlp())))


@pytest.mark.on_cpu
def test_the_data_behind_an_iterator_is_quiet():
    class Noisy(Job):
        def __init__(self):
            super().__init__()
            self.noise = iter(DataLoader(torch.randn(100, 4)))

        def forward(self, inputs):
            return self.net(inputs + next(self.noise))

    assert_sound(Noisy, max_epochs=1)


def test_a_store_of_samples_is_told_to_move_them():
    class Replaying(Job):
        def __init__(self):
            super().__init__()
            self.seen = [torch.randn(4) for _ in range(32)]

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + self(torch.stack(self.seen)).square().mean()

    assert ".to(self.device)" in assert_named(RULE, Replaying, accelerator="cpu").fix

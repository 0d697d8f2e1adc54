import copy
from functools import partial

import pytest
import torch
from torch import nn

from tests.checks.gradients.optimizing import varied
from tests.checks.jobs import Job, assert_named, assert_sound, findings_of, resumed
from tests.helpers import mlp


class Branched(Job):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"side": mlp(seed=1)})

    def forward(self, inputs):
        return self.net(inputs) + self.side(inputs)

    def side(self, inputs):
        return self.parts["side"](inputs)


class Scaled(Job):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return self.net(inputs) * self.scale


class ZeroInitialized(Branched):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.parts["side"][3].weight)


class Taught(Job):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(mlp(seed=1))

    def loss(self, batch):
        with torch.no_grad():
            target = self.teacher(batch[0])
        return super().loss(batch) + (self(batch[0]) - target).square().mean()


class Averaged(Taught):
    def on_train_batch_end(self, *_):
        for mine, students in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            mine.data.lerp_(students.data, 0.1)


def through(cut):
    return varied(Branched, side=lambda self, inputs: cut(self, self.parts["side"](inputs)))


CUTS = {
    "detach": through(lambda self, x: x.detach()),
    "numpy": through(lambda self, x: torch.from_numpy(x.data.cpu().numpy()).to(x.device)),
    "argmax": through(lambda self, x: nn.functional.one_hot(x.argmax(1), 3)),
    "round": through(lambda self, x: x.round()),
    "no_grad": varied(Branched, side=torch.no_grad()(Branched.side)),
}
SOUND = {
    "branch": Branched,
    "scalar": Scaled,
    "used once, between probes": through(lambda self, x: x if self.global_step == 6 else x.data),
    "weighted from the last epoch": through(lambda self, x: x * (self.current_epoch == 2)),
    "expert without samples": varied(Branched, side=lambda s, x: s.parts["side"](x[:0]).sum(0)),
    "zero-initialized": ZeroInitialized,
    "averaged teacher": Averaged,
    "teacher in no optimizer": varied(
        Taught, configure_optimizers=lambda self: torch.optim.SGD(self.net.parameters(), lr=0.05)
    ),
    "kept in the graph for DDP": varied(
        Branched, side=lambda self, _: 0 * sum(p.sum() for p in self.parts.parameters())
    ),
}


@pytest.mark.parametrize("kind", CUTS)
def test_a_branch_that_is_cut_off_is_one_finding(kind):
    found = [finding for finding in findings_of(CUTS[kind]) if finding.severity != "hint"]
    assert [(finding.rule, finding.where) for finding in found] == [("no-gradient", "parts.side.0")]


def test_a_parameter_that_is_read_as_a_number_is_named():
    job = varied(Scaled, forward=lambda self, inputs: self.net(inputs) * self.scale.item())
    assert_named("no-gradient", job, where="scale")


class Forces(Job):
    """Learns a slope, from which the output's bias and the offset drop out."""

    def __init__(self, read=lambda offset: offset):
        super().__init__(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
        self.offset, self.read = nn.Parameter(torch.ones(1, 1)), read

    @torch.enable_grad()
    def loss(self, batch):
        places = batch[0].clone().requires_grad_()
        energy = (self.net(places) + self.read(self.offset)).sum()
        (slope,) = torch.autograd.grad(energy, places, create_graph=True)
        self.log("energy", energy, batch_size=8)
        return nn.functional.mse_loss(slope, batch[0]) + self.penalty(energy)

    def penalty(self, energy):
        return 0


def test_what_drops_out_of_a_derivative_gets_a_hint_by_its_own_name():
    (hint,) = [hint for hint in assert_sound(Forces) if hint.rule == "no-gradient"]
    assert hint.message.startswith("offset, net.2.bias got no gradient")


def test_a_part_that_is_cut_off_from_a_derivative_is_named():
    finding = assert_named("no-gradient", lambda: Forces(torch.Tensor.detach), where="offset")
    assert "net.2" not in finding.message


def test_an_energy_term_that_is_cut_off_beside_the_slope_is_named():
    job = varied(Forces, penalty=lambda self, energy: energy.detach().square())
    assert_named("no-gradient", job, where="offset, net.2.bias took part")


def test_a_penalty_on_a_derivative_that_never_joins_the_loss_is_named():
    class Forgets(Forces):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Linear(4, 4)

        @torch.enable_grad()
        def loss(self, batch):
            features = self.trunk(batch[0])
            penalty = super().loss([features])
            return features.square().mean() + penalty.item()

    assert_named("no-gradient", Forgets, where="net.0")


def test_a_long_run_hears_before_its_end():
    options = {"max_epochs": 50, "limit_val_batches": 0}
    assert assert_named("no-gradient", CUTS["detach"], **options).step < 400


@pytest.mark.parametrize("kind", SOUND)
def test_parts_that_learn_or_are_not_meant_to_are_quiet(kind):
    assert "no-gradient" not in [hint.rule for hint in assert_sound(SOUND[kind])]


@pytest.mark.parametrize(
    "job",
    [
        varied(Branched, side=lambda self, inputs: 0),
        through(lambda self, x: torch.zeros_like(x.tanh())),
        varied(Taught, on_train_epoch_start=lambda self: self.teacher.eval()),
    ],
    ids=["never runs", "output dropped", "teacher in eval mode"],
)
def test_an_unused_layer_is_a_hint(job):
    assert "no-gradient" in [hint.rule for hint in assert_sound(job)]


def resumed_with(optimizer, job):
    job = varied(job, configure_optimizers=lambda self: optimizer(self.parameters()))
    return resumed(job, after_steps=8)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor])
@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda x: 0 * x], ids=["detach", "zero"])
def test_a_part_that_learned_before_a_resume_is_sound(cut, optimizer):
    job = through(lambda self, x: x if self.current_epoch == 0 else cut(x))
    assert_sound(resumed_with(optimizer, job))


@pytest.mark.parametrize(
    ("kind", "optimizer", "severity"),
    [
        ("detach", torch.optim.AdamW, "warning"),
        ("detach", partial(torch.optim.Adagrad, initial_accumulator_value=0.1), "warning"),
        ("round", torch.optim.AdamW, "warning"),
        ("round", torch.optim.NAdam, "warning"),
        ("round", partial(torch.optim.SGD, momentum=0.9, weight_decay=0.01), "hint"),
    ],
)
def test_a_part_that_never_learned_is_named_after_a_resume(kind, optimizer, severity):
    job = resumed_with(optimizer, CUTS[kind])
    assert_named("no-gradient", job, where="parts.side", severity=severity)

"""The rule batch-mixing, and the side passes behind it."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from lit_guide import GuideDataModule
from lit_guide.callbacks import Guard
from tests.checks.jobs import assert_named, assert_sound, run_job
from tests.checks.loss.scored import Scored, labelled
from tests.helpers import mlp, run_python

RULE = "batch-mixing"


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def behind(function):
    return lambda: Scored(net=nn.Sequential(mlp(outputs=6), Apply(function), nn.Linear(6, 3)))


def recurrent(batch_first, length=6, prepare=lambda x: x, time=1, job=Scored, collate=None):
    def build():
        layers = [Apply(prepare), nn.GRU(4, 8, batch_first=batch_first)]
        net = nn.Sequential(*layers, Apply(lambda out: out[0].select(time, -1)), nn.Linear(8, 3))
        return job(net=net, shape=(length, 4), collate=collate)

    return build


def time_first(samples):
    inputs, labels = default_collate(samples)
    return inputs.transpose(0, 1).contiguous(), labels


@pytest.mark.parametrize(
    "function",
    [
        lambda x, dim: x.softmax(dim),
        lambda x, dim: x - x.mean(dim, keepdim=True),
        lambda x, dim: F.normalize(x, dim=dim),
    ],
    ids=["softmax", "mean", "norm"],
)
def test_the_wrong_dimension_is_named_at_its_layer(function):
    assert assert_named(RULE, behind(lambda x: function(x, 0)), max_epochs=1).where == "net.1"
    assert_sound(behind(lambda x: function(x, 1)), max_epochs=1)


@pytest.mark.parametrize("length", [6, 8])
def test_a_forgotten_batch_first_is_named(length):
    assert "batch_first=True" in assert_named(RULE, recurrent(False, length), where="net.1").fix
    assert_sound(recurrent(True, length), max_epochs=1)


def test_attention_across_the_batch_is_named():
    def build(batch_first):
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first)
        return Scored(net=nn.Sequential(layer, nn.Flatten(), nn.Linear(24, 3)), shape=(6, 4))

    assert_named(RULE, lambda: build(False), where="net.0.self_attn", precision="bf16-mixed")
    assert_sound(lambda: build(True), max_epochs=1)


def test_a_view_in_place_of_a_permute_is_named():
    assert_named(RULE, recurrent(False, prepare=lambda x: x.view(6, -1, 4), time=0), where="net.0")
    assert_sound(recurrent(False, prepare=lambda x: x.transpose(0, 1), time=0), max_epochs=1)


@pytest.mark.parametrize("length", [6, 8])
def test_time_first_data_is_quiet(length):
    class Transposing(Scored):
        def loss(self, batch):
            return super().loss((batch[0].transpose(0, 1), batch[1]))

    assert_sound(recurrent(False, length, time=0, collate=time_first), max_epochs=1)
    assert_sound(recurrent(False, length, time=0, job=Transposing), max_epochs=1)


@pytest.mark.parametrize("length", [6, 8])
def test_data_made_time_first_by_a_transfer_hook_is_quiet(length):
    class Turning(Scored):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0].transpose(0, 1).contiguous(), batch[1]

    assert_sound(recurrent(False, length, time=0, job=Turning), max_epochs=1)


def test_a_layer_that_the_step_calls_is_named_although_time_is_as_long_as_the_batch():
    class Stepwise(Scored):
        def __init__(self, turns):
            super().__init__(net=nn.Linear(8, 3), shape=(8, 4))
            self.embed, self.rnn, self.turns = nn.Linear(4, 8), nn.LSTM(8, 8), turns

        def loss(self, batch):
            steps = self.embed(batch[0].transpose(0, 1) if self.turns else batch[0]).relu()
            last = self.rnn(steps)[0].select(0 if self.turns else 1, -1)
            return F.cross_entropy(self.net(last), batch[1])

    assert_named(RULE, lambda: Stepwise(turns=False), where="rnn", max_epochs=1)
    assert_sound(lambda: Stepwise(turns=True), max_epochs=1)


def test_time_first_data_in_a_batch_first_layer_is_named():
    assert_named(RULE, recurrent(True, time=0, collate=time_first), where="net.1", max_epochs=1)


def test_mixing_that_begins_late_in_a_forward_that_is_called_directly_is_named():
    class Late(Scored):
        def forward(self, inputs):
            scores = self.net(inputs)
            return scores - scores.mean(0) if self.current_epoch == 2 else scores

        def loss(self, batch):
            return F.cross_entropy(self.forward(batch[0]), batch[1])

    assert assert_named(RULE, Late).step >= 16


class Changing(Scored):
    """Has a layer that goes from one function to another when an epoch starts."""

    def __init__(self, first, then, epoch):
        super().__init__(net=nn.Sequential(mlp(outputs=6), Apply(first), nn.Linear(6, 3)))
        self.then, self.epoch = then, epoch

    def on_train_epoch_start(self):
        if self.current_epoch == self.epoch:
            self.net[1].function = self.then


@pytest.mark.parametrize("epoch", [3, 20])
def test_mixing_that_brings_a_new_operation_is_named_at_the_next_probe(epoch):
    build = partial(Changing, lambda x: x, lambda x: x - x.mean(0), epoch)

    assert 8 * epoch <= assert_named(RULE, build, max_epochs=60).step <= 16 * epoch


def test_mixing_that_brings_no_new_operation_is_named_long_before_the_end():
    build = partial(Changing, lambda x: x.softmax(1), lambda x: x.softmax(0), 3)

    assert assert_named(RULE, build, max_epochs=100).step < 8 * 99


def test_mixing_that_begins_within_the_only_epoch_is_named_at_the_last_steps():
    class Late(Scored):
        def forward(self, inputs):
            return self.net(inputs.softmax(0 if self.global_step > 3 else 1))

    assert assert_named(RULE, Late, max_epochs=-1, max_steps=8).step == 7


# After one update the effect is still below what TF32 may round away on a GPU.
@pytest.mark.on_cpu
@pytest.mark.parametrize(("accumulation", "step"), [(1, 1), (4, 8)])
def test_mixing_behind_a_head_that_starts_at_zero_is_named_once_it_has_moved(accumulation, step):
    def build():
        job = behind(lambda x: x - x.mean(0))()
        nn.init.zeros_(job.net[2].weight)
        return job

    options = {"accumulate_grad_batches": accumulation, "max_epochs": 10}
    assert assert_named(RULE, build, **options).step == step


@pytest.mark.parametrize("sanity_batches", [0, 2])
def test_mixing_behind_a_gate_that_opens_slowly_is_named_in_a_run_of_one_epoch(sanity_batches):
    class Gated(Scored):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.full((4,), 1e-6))

        def forward(self, inputs):
            return self.net(inputs + self.gate * inputs.mean(0))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-3)

        def on_train_batch_start(self, batch, batch_idx):
            self.optimizers().param_groups[0]["lr"] = 1e-3 * min(1, batch_idx / 50)

        def train_dataloader(self):
            return DataLoader(super().train_dataloader().dataset, 8, sampler=[*range(64)] * 25)

    finding = assert_named(RULE, Gated, max_epochs=1, num_sanity_val_steps=sanity_batches)

    assert 128 < finding.step < 200


def test_a_model_that_never_changes_is_repeated_only_at_the_start_and_the_end(capsys):
    def note_size(inputs):
        print(len(inputs))
        return inputs

    run_job(behind(note_size), Guard(select=[RULE]), max_epochs=40)

    # Two passes on five samples each: before training, after one update, and in the last epoch.
    assert capsys.readouterr().out.split().count("5") == 6


def test_a_forward_that_is_called_directly_is_repeated_on_its_original_argument():
    class Direct(Scored):
        def forward(self, inputs):
            inputs = inputs.reshape(4, -1).T
            return self.net(inputs)

        def loss(self, batch):
            return F.cross_entropy(self.forward(batch[0]), batch[1])

    assert_named(RULE, Direct, where="Direct", max_epochs=1)


def test_a_shared_input_as_long_as_the_batch_is_quiet():
    class Prototypes(Scored):
        def forward(self, inputs, prototypes):
            return self.net(inputs + prototypes.mean(0))

        def loss(self, batch):
            prototypes = torch.arange(32.0, device=self.device).view(8, 4) / 32
            return F.cross_entropy(self(batch[0], prototypes), batch[1])

    assert_sound(Prototypes, max_epochs=1)


def test_a_softmax_over_the_batch_in_the_step_is_named():
    assert_named(RULE, lambda: Scored(lambda s, y: F.nll_loss(s.log_softmax(0), y)), max_epochs=1)


def prepared_in_the_step(prepare, **options):
    class Prepares(Scored):
        def loss(self, batch):
            return F.cross_entropy(self.net(prepare(batch[0])), batch[1])

    return lambda: Prepares(**options)


@pytest.mark.parametrize(
    "prepare",
    [lambda x: (x - x.mean(0)) / (x.std(0) + 1e-5), lambda x: x / (x.max() - x.min())],
    ids=["standardized", "range"],
)
def test_batch_statistics_in_the_step_are_named(prepare):
    assert_named(RULE, prepared_in_the_step(prepare), where="test_batch_mixing.py", max_epochs=1)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, dim: (x.mean(2, keepdim=True).softmax(dim) * x).sum(1),
        lambda x, dim: torch.bmm(F.softmax(x[..., :1], dim=dim).transpose(1, 2), x).squeeze(1),
        lambda x, dim: torch.einsum("bt,btf->bf", torch.softmax(x[..., 0], dim - 2), x),
        lambda x, dim: F.normalize(x, dim=dim).mean(1),
        lambda x, dim: (x / x.abs().sum(dim, keepdim=True)).amax(1),
    ],
    ids=["sum", "bmm", "einsum", "norm", "share"],
)
def test_weights_taken_over_the_batch_in_the_step_are_named(pool):
    faulty, sound = (prepared_in_the_step(partial(pool, dim=d), shape=(5, 4)) for d in (0, 1))
    assert_named(RULE, faulty, where="test_batch_mixing.py", max_epochs=1)
    assert_sound(sound, max_epochs=1)


@pytest.mark.parametrize(
    "layer", [lambda: nn.GRU(4, 4), lambda: nn.TransformerEncoderLayer(4, 2, 8)]
)
def test_a_view_in_place_of_a_transpose_in_the_step_is_named(layer):
    class Turns(Scored):
        def __init__(self, turn):
            super().__init__(shape=(5, 4))
            self.encoder, self.turn = layer(), turn

        def loss(self, batch):
            states = self.encoder(self.turn(batch[0]) + 1)
            states = states[0] if isinstance(states, tuple) else states
            return F.cross_entropy(self.net(states[-1]), batch[1])

    finding = assert_named(RULE, lambda: Turns(lambda x: x.view(5, -1, 4)), max_epochs=1)
    assert "transpose(0, 1)" in finding.fix
    assert_sound(lambda: Turns(lambda x: x.transpose(0, 1)), max_epochs=1)


class UndoesItsView(Scored):
    def loss(self, batch):
        scores = self.net(batch[0].view(5, 8, 4)).view(8, 5, 3)
        return F.cross_entropy(scores.mean(1), batch[1])


class PoolsABag(Scored):
    def loss(self, batch):
        instances = batch[0].mean(1)
        bag = instances[:, :1].softmax(0).transpose(0, 1) @ instances
        return F.cross_entropy(self.net(bag), batch[1][:1])


class WeighsAsManyBranchesAsSamples(Scored):
    def __init__(self, shape):
        super().__init__(shape=shape)
        self.shares = nn.Parameter(torch.randn(8, 1, 1))

    def loss(self, batch):
        branches = torch.stack([batch[0].mean(1) * scale for scale in range(8)])
        return F.cross_entropy(self.net((self.shares.softmax(0) * branches).sum(0)), batch[1])


@pytest.mark.parametrize("kind", [UndoesItsView, PoolsABag, WeighsAsManyBranchesAsSamples])
def test_views_and_softmaxes_in_the_step_that_mix_no_outputs_are_quiet(kind):
    assert_sound(lambda: kind(shape=(5, 4)), max_epochs=1)


def test_windows_as_long_as_the_batch_are_quiet():
    class Windows(Scored):
        def __init__(self):
            super().__init__(shape=(24, 4))
            self.encoder = nn.GRU(4, 4, batch_first=True)

        def loss(self, batch):
            last = self.encoder(batch[0].reshape(-1, 8, 4))[0][:, -1]
            return F.cross_entropy(self.net(last.reshape(8, 3, 4).mean(1)), batch[1])

    assert_sound(Windows, max_epochs=1)


@pytest.mark.parametrize(
    "samples",
    [
        iter,
        lambda x: (x[i] for i in range(len(x))),
        lambda x: (x[i : i + 1][0] for i in range(len(x))),
        lambda x: (one.squeeze(0) for one in x.split(1)),
    ],
    ids=["iter", "index", "slice", "split"],
)
def test_a_loop_over_samples_with_as_many_steps_is_quiet(samples):
    class Loops(Scored):
        def loss(self, batch):
            scores = [self.net(one.softmax(0) * one).sum(0) for one in samples(batch[0])]
            return F.cross_entropy(torch.stack(scores), batch[1])

    assert_sound(lambda: Loops(shape=(8, 4)), max_epochs=1)


def test_a_softmax_over_the_batch_between_two_layers_is_named():
    class Attends(Scored):
        def __init__(self, dim):
            super().__init__(shape=(5, 4))
            self.encoder, self.dim = nn.GRU(4, 4, batch_first=True), dim

        def loss(self, batch):
            states, _ = self.encoder(batch[0].sin())
            pooled = (states.softmax(self.dim) * states).sum(1)
            return F.cross_entropy(self.net(pooled), batch[1])

    assert_named(RULE, lambda: Attends(0), where="test_batch_mixing.py", max_epochs=1)
    assert_sound(lambda: Attends(1), max_epochs=1)


EDGES = torch.eye(8).roll(1, 0) + 0.1


def over_neighbours(edges, x):
    return ((edges / edges.sum(0)) @ x).mean(1)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: over_neighbours(EDGES.to(x.device), x),
        lambda x: over_neighbours(EDGES.type_as(x), x),
        lambda x: over_neighbours(x.new_ones(8, 8).tril(), x),
        lambda x: (F.normalize(EDGES.to(x.device).t(), p=1, dim=0) @ x).mean(1),
    ],
    ids=["adjacency", "cast", "made like the batch", "normalized"],
)
def test_tensors_that_are_as_long_as_the_batch_by_chance_are_quiet(pool):
    assert_sound(prepared_in_the_step(pool, shape=(8, 4)), max_epochs=1)


def filled_with(x):
    buffer = x.new_zeros(x.shape)
    buffer[:, :] = x
    return buffer


@pytest.mark.parametrize("remake", [filled_with, lambda x: torch.cat(tensors=[x], dim=1)])
def test_the_batch_is_followed_through_assignments_and_keywords(remake):
    def centered(dim):
        return prepared_in_the_step(lambda x: (y := remake(x)) - y.mean(dim, keepdim=True))

    assert_named(RULE, centered(0), where="test_batch_mixing.py", max_epochs=1)
    assert_sound(centered(1), max_epochs=1)


def test_batch_statistics_are_named_with_our_data_module_too():
    def build():
        job = prepared_in_the_step(lambda x: x - x.mean(0))()
        data = GuideDataModule(labelled(64, (4,), 0), batch_size=8)
        job.run = lambda trainer: trainer.fit(job, data)
        return job

    assert_named(RULE, build, where="test_batch_mixing.py", max_epochs=1)


def test_statistics_of_each_sample_or_for_the_loss_alone_are_quiet():
    assert_sound(prepared_in_the_step(lambda x: x - x.mean(1, keepdim=True)), max_epochs=1)
    assert_sound(lambda: Scored(lambda z, y: F.cross_entropy(z - z.mean(0), y)), max_epochs=1)
    net = nn.Sequential(mlp(), Apply(lambda z: z.mean(0)))
    over_time = prepared_in_the_step(
        lambda x: x - x.mean(0), net=net, shape=(8, 4), collate=time_first
    )
    assert_sound(over_time, max_epochs=1)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_layer_inside_a_compiled_network_is_named():
    net = torch.compile(nn.Sequential(mlp(), nn.LogSoftmax(0)), backend="aot_eager")
    assert_named(RULE, lambda: Scored(net=net), where="net.1", max_epochs=1, limit_val_batches=0)


def test_a_graph_is_quiet():
    class Neighbours(Scored):
        def forward(self, nodes, adjacency):
            return self.net(adjacency @ nodes)

        def loss(self, batch):
            adjacency = torch.eye(8, device=self.device).roll(1, 0) + 0.1
            return F.cross_entropy(self(batch[0], adjacency), batch[1])

    assert_sound(Neighbours, max_epochs=1)


@pytest.mark.parametrize(
    "finish",
    [lambda table: table, lambda table: table.log_softmax(1), lambda table: table.logsumexp(1)],
    ids=["similarities", "log-probabilities", "losses"],
)
def test_contrastive_outputs_are_quiet(finish):
    def build():
        net = nn.Sequential(mlp(), Apply(lambda z: finish(z @ z.T)))
        return Scored(lambda output, _: output.square().mean(), net)

    assert_sound(build, max_epochs=1)


def test_noise_is_not_mixing():
    assert_sound(behind(lambda x: x + torch.randn_like(x)), max_epochs=1)
    assert_sound(behind(lambda x: torch.distributions.Gamma(x.exp(), 1).rsample()), max_epochs=1)


def test_batch_statistics_that_were_asked_for_get_a_hint():
    def build():
        return Scored(net=nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), mlp()))

    assert RULE in [hint.rule for hint in assert_sound(build, max_epochs=1)]


def test_a_side_pass_leaves_no_trace():
    class Busy(Scored):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))
            self.calls, self.history, self.generator = 0, {"sizes": []}, torch.Generator()
            self.net[0].eval()

        def forward(self, inputs):
            self.calls += 1
            self.total += 1
            self.history["sizes"].append(len(inputs))
            self.net[0].weight.data.mul_(0.99)
            self.log("calls", 1.0, reduce_fx="sum", on_epoch=True, on_step=False)
            return self.net(inputs + torch.rand((), generator=self.generator))

    def outcome(*guards):
        hooked = []

        def build():
            job = Busy()
            job.net.register_forward_hook(lambda *_: hooked.append(1))
            return job

        job, draws = run_job(build, *guards)
        state = {name: value.tolist() for name, value in job.state_dict().items()}
        modes = [part.training for part in job.modules()]
        return state, modes, job.calls, job.history, hooked, draws, job.trainer.callback_metrics

    guard = Guard(select=[RULE])
    assert outcome(guard) == outcome()
    assert not guard.failed_checks


def test_a_side_pass_that_runs_out_of_memory_is_skipped():
    def fragile(inputs):
        if len(inputs) != 8 or not torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        return inputs

    assert_sound(behind(fragile), max_epochs=1, limit_val_batches=0)


TWO_RANKS = """
import torch
from lit_guide.callbacks import Guard
from tests.checks.jobs import run_job
from tests.checks.loss.test_batch_mixing import behind

def talks(inputs):
    torch.distributed.all_reduce(torch.ones(1))
    return inputs - inputs.mean(0)

for function in (talks, lambda inputs: inputs.softmax(0)):
    print("== job", flush=True)
    guard = Guard(select=["batch-mixing"])
    run_job(behind(function), guard, devices=2, strategy="ddp_fork", max_epochs=1)
"""


@pytest.mark.slow
def test_under_ddp_mixing_is_named_and_a_forward_that_talks_to_other_ranks_is_left_alone():
    Path("ranks.py").write_text(TWO_RANKS)
    done = run_python("ranks.py")
    assert done.returncode == 0, done.stderr
    _, talking, mixing = done.stdout.split("== job")
    assert "[batch-mixing]" not in talking
    assert "failed with" not in done.stderr
    assert "warning[batch-mixing] net.1" in mixing


def test_a_side_pass_leaves_a_dict_with_its_own_length_alone():
    class Vocabulary(dict):
        def __init__(self):
            self.words = []

        def __len__(self):
            return len(self.words) + 1

        def __setitem__(self, word, number):
            self.words.append(word)
            super().__setitem__(word, number)

    class Reads(Scored):
        def __init__(self):
            super().__init__()
            self.vocabulary = Vocabulary()
            self.vocabulary["a"] = 1

        def forward(self, x):
            return self.net(x - x.mean(0))

    guard = Guard(select=[RULE])
    job, _ = run_job(Reads, guard, max_epochs=1)
    assert [finding.rule for finding in guard.findings] == [RULE]
    assert job.vocabulary.words == ["a"]

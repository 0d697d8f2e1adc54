"""The rule frozen-norm-updates."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks.checks.gradients.reading import parameters_of
from lit_guide.callbacks.checks.mode.evaluating import subject
from lit_guide.callbacks.checks.mode.fingerprints import is_readable
from lit_guide.callbacks.checks.mode.parts import (
    has_weights,
    keeps_running_statistics,
    neighbours,
    parents_in,
    trained_by,
)

# Weights may rest for a while in a GAN or a target network, so the verdict waits this many
# batches, or until the next epoch.
_PATIENCE = 200
_SAMPLE_SIZE = 256


@dataclass
class _Suspect:
    """A norm layer whose statistics moved in a step that didn't train it."""

    weights: list[nn.Parameter]
    values: list[Tensor]
    step: int
    is_cut_off: bool
    is_left_out: bool
    has_rested: bool = False

    def is_unchanged(self) -> bool:
        pairs = zip(self.values, _samples(self.weights), strict=True)
        return all(torch.equal(then.cpu(), now.cpu()) for then, now in pairs)


class FrozenNormUpdates(Check):
    """A frozen norm layer's running statistics move.

    A layer is frozen if nothing trains it: through `requires_grad_(False)`, `torch.no_grad()`, or
    by being left out of the optimizer. One without weights goes by the layers beside it.

    Why it matters:
        Freezing the weights doesn't freeze the statistics. The pretrained features drift, and
        differ between training and evaluation.

    Failing:
        model = Base()
        backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False)
        model.net = nn.Sequential(backbone, nn.Linear(4, 3))
        fit(model)

    Fixed:
        model = Base()
        backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False)
        model.net = nn.Sequential(backbone.eval(), nn.Linear(4, 3))
        fit(model)

    Stays quiet on:
        Frozen layers in eval mode or without running statistics, norm layers left trainable in a
        frozen backbone, and networks that take turns, as in a GAN. A momentum encoder gets a hint.

    Known false alarms and misses:
        It warns of statistics that are meant to adapt to a new domain, and of a target network
        that isn't refreshed within an epoch or 200 batches of a start or a resume. It misses layers
        that are frozen for less than that. One whose weights change in that time, by your code or
        in a few steps between probes, passes for a target network and gets only the hint.
    """

    rule = "frozen-norm-updates"
    needs_whole_model = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._means: dict[nn.Module, Tensor] = {}
        self._trained: set[int] = set()
        self._updated: set[int] = set()
        self._ever_trained: set[int] = set()
        self._suspects: dict[nn.Module, _Suspect] = {}
        # Their weights were seen to change without an optimizer, and may rest for any time.
        self._followers: set[nn.Module] = set()
        self._batches_waited = 0
        self._is_last_chance = False

    @override
    def on_train_epoch_start(self) -> None:
        self._batches_waited = _PATIENCE

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        self._batches_waited += 1
        is_due = self._suspects and self._batches_waited > _PATIENCE
        if self._is_last_chance:
            self._judge()
        elif is_due and all(map(self._has_had_time_to_move, self._suspects.values())):
            self._give_last_chance()
        if self.run.is_probed:
            self._means = {
                layer: mean.clone()
                for layer in self.run.module.modules()
                if layer.training
                and keeps_running_statistics(layer)
                and is_readable(mean := _running_mean(layer))
            }

    @override
    def on_before_update(self, optimizer: Optimizer) -> None:
        if self._is_last_chance:
            self._ever_trained |= trained_by(optimizer)
        elif self._means:
            self._trained |= trained_by(optimizer)
            self._updated |= _held_by([optimizer])

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        means, trained, updated = self._means, self._trained, self._updated
        self._means, self._trained, self._updated = {}, set(), set()
        if not updated:
            return
        self._ever_trained |= trained
        untrained = [
            layer
            for layer in means
            if layer not in self._suspects and trained.isdisjoint(map(id, layer.parameters()))
        ]
        if not untrained:
            return
        parents = parents_in(self.run.module)
        # Weights whose optimizer didn't step may only be waiting for their turn.
        active = trained | (_held_by(self.run.trainer.optimizers) - updated)
        for layer in untrained:
            around = _weights_around(layer, parents)
            weights = list(layer.parameters()) if has_weights(layer) else around
            if not weights or not active.isdisjoint(map(id, weights)):
                continue
            if layer in self._followers and self._ever_trained.isdisjoint(map(id, weights)):
                continue
            # Trainable in a frozen block, as BackboneFinetuning leaves it, it is meant to adapt.
            is_left_trainable = any(weight.grad is not None for weight in weights) and (
                any(weight.requires_grad for weight in weights)
                and not all(w.requires_grad and id(w) not in trained for w in around[:1])
            )
            has_moved = not torch.equal(means[layer], _running_mean(layer))
            if has_moved and not is_left_trainable:
                if not self._suspects:
                    self._batches_waited = 0
                    self.listen_on_every_step("on_train_batch_start")
                is_cut_off = all(w.requires_grad and id(w) in updated for w in weights)
                is_left_out = all(w.requires_grad and id(w) not in updated for w in weights)
                self._suspects[layer] = _Suspect(
                    weights, _samples(weights), self.run.step, is_cut_off, is_left_out
                )

    @override
    def on_end(self) -> None:
        self._suspects = {k: s for k, s in self._suspects.items() if self._has_had_time_to_move(s)}
        self._judge()

    def _has_had_time_to_move(self, suspect: _Suspect) -> bool:
        """A momentum encoder may be updated only inside the next training step."""
        return self.run.step - suspect.step >= 2

    def _give_last_chance(self) -> None:
        """A target network may be refreshed inside an epoch's first batch."""
        self._is_last_chance = True
        self.listen_on_every_step("on_train_batch_start", "on_before_update")
        for suspect in self._suspects.values():
            suspect.has_rested = suspect.is_unchanged()

    def _judge(self) -> None:
        suspects, self._suspects, self._is_last_chance = self._suspects, {}, False
        self.listen_on_every_step()
        frozen: dict[str, nn.Module] = {}
        following: dict[str, nn.Module] = {}
        for layer, suspect in suspects.items():
            path = self.run.path(layer)
            if path is None or self.is_ignored(path):
                continue
            is_trained = not self._ever_trained.isdisjoint(map(id, suspect.weights))
            # Being unfrozen in that batch doesn't undo the drift before it.
            if suspect.is_unchanged() or (suspect.has_rested and is_trained):
                frozen[path] = layer
            elif not is_trained:
                following[path] = layer
                self._followers.add(layer)
        if frozen:
            first = suspects[next(iter(frozen.values()))]
            state = "the weights are frozen"
            fix = "call eval() on the frozen part, and again after each call of train()."
            # From outside, a detach() by mistake looks just like freezing.
            if first.is_cut_off:
                state = "no gradient reaches the weights"
                fix = f"if they should learn, remove the detach() or no_grad(). If not, {fix}"
            elif first.is_left_out:
                state = "no optimizer holds the weights"
                fix = f"if they should learn, add them to an optimizer. If not, {fix}"
            self.report(
                next(iter(frozen)),
                f"The running statistics of {subject(frozen)} moved at step {first.step}, although "
                f"{state}.\nThe frozen features drift, and differ in evaluation.",
                fix,
                modules=frozen,
                step=first.step,
            )
            self.retire()
        elif following:
            self.report(
                next(iter(following)),
                f"The running statistics of {subject(following)} move while no optimizer trains "
                "the weights, which change by other means, as in a momentum encoder.",
                "nothing if that is meant; otherwise call eval() on that part.",
                modules=following,
                severity="hint",
            )


def _running_mean(layer: Any) -> Tensor:
    return layer.running_mean


def _weights_around(layer: nn.Module, parents: dict[nn.Module, nn.Module]) -> list[nn.Parameter]:
    """Outside a Sequential, the order of the layers says nothing about which one feeds which."""
    block = parents.get(layer, layer)
    parts = neighbours(layer, parents)
    if not isinstance(block, nn.Sequential) and not has_weights(layer) and has_weights(block):
        parts = [block]
    return [weight for part in parts for weight in part.parameters()]


def _held_by(optimizers: list[Optimizer]) -> set[int]:
    return {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}


def _samples(weights: list[nn.Parameter]) -> list[Tensor]:
    return [w.detach().flatten()[:_SAMPLE_SIZE].clone() for w in weights if is_readable(w)]

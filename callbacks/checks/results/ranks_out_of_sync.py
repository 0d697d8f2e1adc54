"""The rule ranks-out-of-sync."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.compiled_names import uncompiled
from lit_guide.callbacks._support.output import counted
from lit_guide.callbacks.checks.gradients.reading import layer_of

# Ranks on unlike hardware add up equal weights in a different order.
_TOLERANCE = 2e-6
# Code that averages weights by hand lets them differ for a few steps at a time.
_PROBES_TO_WAIT = 8


class RanksOutOfSync(Check):
    """Parameters differ between DDP ranks.

    Why it matters:
        DDP copies the weights once, and from then on only averages gradients. Ranks that have
        drifted apart train different models with each other's gradients, and only rank 0's is
        saved.

    Failing:
        class Model(Base):
            def on_train_epoch_start(self):
                if self.global_rank == 0:
                    self.net[0].weight.data.mul_(0.9)

        fit(Model(), devices=2)

    Fixed:
        class Model(Base):
            def on_train_epoch_start(self):
                self.net[0].weight.data.mul_(0.9)

        fit(Model(), devices=2)

    Stays quiet on:
        Sharded strategies, buffers such as BatchNorm's statistics, parameters that DDP was told
        to ignore, local SGD, and changes that one rank makes once training is over.

    Known false alarms and misses:
        It warns of weights that are averaged by hand, unless they agree when an epoch ends. It
        compares each parameter's sum and norm, and so misses a drift below two parts in a million.
    """

    rule = "ranks-out-of-sync"
    needs_whole_model = True
    _meetings_apart = 0

    @override
    def on_start(self) -> None:
        if self.run.trainer.world_size == 1:
            self.retire()
        elif internals.averages_weights_periodically(self.run.trainer.strategy):
            self.cannot_run("ranks only average their weights now and then")

    @override
    def share(self) -> Any:
        own_to_each_rank = getattr(self.run.trainer.model, "parameters_to_ignore", ())
        parameters = {
            uncompiled(name): parameter.detach()
            for name, parameter in self.run.module.named_parameters()
            if _is_whole(parameter) and name not in own_to_each_rank and not self.is_ignored(name)
        }
        if not parameters:
            return None
        device = self.run.trainer.strategy.root_device
        prints = torch.stack([_fingerprint(value).to(device) for value in parameters.values()])
        return dict(zip(parameters, prints.tolist(), strict=True))

    @override
    def on_shared(self, shares: list[Any]) -> None:
        apart = {
            name: rank
            for rank, share in enumerate(shares[1:], start=1)
            for name, mine in shares[0].items()
            if name in share and _differ(mine, share[name])
        }
        self._meetings_apart = self._meetings_apart + 1 if apart else 0
        if self._meetings_apart < (_PROBES_TO_WAIT if self.run.meeting == "probe" else 2):
            return
        name, rank = next(iter(apart.items()))
        others = f", as for {counted(len(apart) - 1, 'more parameter')}" if len(apart) > 1 else ""
        self.report(
            name,
            f"{name} differs between rank 0 and rank {rank} at step {self.run.step}{others}.\n"
            "The ranks train different models, and only rank 0's is saved.",
            "change weights, gradients and learning rates alike on every rank. A layer that is "
            "built or unfrozen after DDP has started isn't synchronized.",
            modules=[layer_of(path) for path in apart],
        )
        self.retire()


def _is_whole(parameter: Tensor) -> bool:
    """Lazy, quantized and distributed parameters have classes of their own."""
    is_dense = parameter.layout == torch.strided and not parameter.is_meta
    return type(parameter) is nn.Parameter and is_dense and parameter.numel() > 0


def _fingerprint(value: Tensor) -> Tensor:
    """The norm, and a sum that is scaled to be no larger."""
    value = (torch.view_as_real(value) if value.is_complex() else value).float()
    return torch.stack([torch.linalg.vector_norm(value), value.sum() / math.sqrt(value.numel())])


def _differ(one: list[float], other: list[float]) -> bool:
    return any(abs(a - b) > _TOLERANCE * one[0] for a, b in zip(one, other, strict=True))

"""The rule batch-mixing."""

import re
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from typing_extensions import override

from lit_guide.callbacks._guard.call_site import calling_line
from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.layers import has_running_statistics
from lit_guide.callbacks._guard.nests import is_dense
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks.checks.loss.calls import OutermostCalls
from lit_guide.callbacks.checks.loss.rounds import Rounds
from lit_guide.callbacks.checks.loss.sample_axis import readings, stacks_samples
from lit_guide.callbacks.checks.loss.sample_swap import Experiment
from lit_guide.callbacks.checks.loss.scores import is_normalized
from lit_guide.callbacks.checks.loss.step_mixing import StepMixing

# Models made of these alone need no side pass.
_CANNOT_MIX = re.compile(
    r"Sequential|Identity|Linear|Embedding|Conv.*|.*Pool\dd|Dropout.*|.*LU6?|Tanh|Sigmoid"
    r"|(Layer|Group|RMS)Norm"
)
_SCORES_A_BATCH = re.compile(r"Loss$|Criterion$|^Metric(Collection)?$")
_MIXES_BY_DESIGN = re.compile(
    r"Graph|GCN|GNN|GAT|MessagePassing|Mini[bB]atch|Std[dD]ev|Sinkhorn|Mix[uU]p|Contrastive"
    r"|Mo[eE]|Router|Expert|Quant(?!ile)"
)
_WHY = "Predictions change with the batch's size and order, and scores use other samples' data."


class BatchMixing(Check):
    """In eval mode, one sample's output depends on the other samples in its batch.

    Why it matters:
        The model still trains, but its predictions change with the size and order of the batch,
        so it behaves differently once deployed. The usual causes are a forgotten `batch_first`, a
        softmax or mean over dimension 0, and a `view` where a `permute` was needed. The guard
        repeats a forward pass on the side with one sample changed, in the first batch, after the
        first update, when a probe shows an operation that is new, and in the last epoch or just
        before `max_steps`. Further passes get ever rarer. They begin after step 512, or after step
        128 if a weight starts near zero, as a LayerScale gate does.

    Failing:
        class Model(Base):
            def forward(self, x):
                return self.net(x - x.mean(0, keepdim=True))

        fit(Model())

    Fixed:
        class Model(Base):
            def forward(self, x):
                return self.net(x - x.mean(1, keepdim=True))

        fit(Model())

    Stays quiet on:
        Graphs, time-first layers fed time-first data, similarity tables and contrastive losses,
        and mixing in train mode only. BatchNorm without running statistics gets a hint, and so do
        layers whose class name says that they mix, such as `MinibatchStdDev`.

    Known false alarms and misses:
        It warns of other layers that look across the batch on purpose. In the step itself, between
        module calls, it sees a softmax over the batch that goes into `nll_loss`, and in evaluation
        three kinds of input to a layer: one scaled by the batch's statistics, one weighted by a
        softmax over the batch, and a sequence that `view` has made time-first.
        It misses loaders that state no batch size, scripted modules, forward passes
        that need their hooks, another rank, an iterator, a file or a queue, and effects below about
        3% when the weights themselves are bfloat16, or 0.2% on a GPU, where TF32 rounds as much. It
        often misses a maximum over the batch that is taken after a LayerNorm, since the changed
        sample seldom moves it.
    """

    rule = "batch-mixing"
    commands = ("fit", "validate", "test", "predict")
    needs_whole_model = True
    operations = frozenset({"nll_loss"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._seen = self.observer(OutermostCalls)
        self._step = self.observer(StepMixing)
        self._rounds = Rounds(run)
        self._has_named_a_layer = False
        self._tried: set[nn.Module] = set()
        self._softmax_line = ""

    @override
    def on_train_start(self) -> None:
        self._rounds.start()

    @override
    def on_operation(self, operation: Operation) -> None:
        # A softmax in the step itself is out of a side pass's reach, but shows in the loss's input.
        scores = operation.argument(0, "input")
        if is_dense(scores) and scores.ndim == 2 and 2 < len(scores) != scores.shape[1] > 1:
            chances = scores.float().exp()
            if is_normalized(chances, 0) and not is_normalized(chances, 1):
                self._softmax_line = calling_line()

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        if self._seen.calls and self._rounds.take():
            self._tried = set()
        self._probe(self.run.trainer.train_dataloader)

    @override
    def on_traced_eval_end(self, outputs: Any, batch: Any) -> None:
        loaders = None
        if self._seen.calls or self._step.mixing:
            loaders = getattr(self.run.trainer, f"{self.run.eval_split}_dataloaders")
        self._probe(loaders)

    def _probe(self, loaders: Any) -> None:
        calls = [call for module, call in self._seen.calls.items() if module not in self._tried]
        batch = self._seen.batch
        self._seen.release(self)
        for call in calls:
            if not _may_mix(call.module):
                self._tried.add(call.module)
            elif experiments := readings(self.run.module, call, batch, loaders):
                self._tried.add(call.module)
                if obstacle := call.reach(self.run.module).obstacle:
                    self.run.not_checked[self.rule] = f"a forward pass uses {obstacle}"
                else:
                    self._try(*experiments)
                    self._rounds.note_gates(call.module)
        # Whatever was excused in a layer, the step would show the same mistake again.
        if not self._has_named_a_layer:
            self._judge_step(loaders)
        self._softmax_line, self._step.mixing = "", None

    def _judge_step(self, loaders: Any) -> None:
        if (mixing := self._step.mixing) and stacks_samples(self.run.module, loaders):
            self.report(
                mixing.line,
                f"A layer's input was {mixing.kind.account} at {mixing.line}, during "
                f"{self.run.activity}, at step {self.run.step}.\n{_WHY}",
                mixing.kind.fix,
            )
        elif line := self._softmax_line:
            self.report(
                line,
                f"The loss at {line} got a softmax over the batch, at step {self.run.step}."
                f"\n{_WHY}",
                "take the softmax over the classes, with dim=1.",
            )

    def _try(self, likeliest: Experiment, *rivals: Experiment) -> None:
        layer = likeliest.mixing_layer()
        if layer is not None and not any(rival.keeps_samples_apart() for rival in rivals):
            self._report_layer(layer)

    def _report_layer(self, layer: nn.Module) -> None:
        kind = type(layer).__name__
        path = self.run.path(layer) or kind
        self._has_named_a_layer = True
        owners = [part for part in self.run.module.modules() if layer in part.modules()]
        # The design may be stated by a block around the layer, unless that is one of torch's.
        owners = [layer] if type(layer).__module__.startswith("torch.nn.") else owners
        is_meant = isinstance(layer, _BatchNorm) or any(
            _MIXES_BY_DESIGN.search(base.__name__) for part in owners for base in type(part).__mro__
        )
        self.report(
            path,
            f"{path} ({kind}) mixes samples in eval mode, at step {self.run.step}: changing one "
            f"sample changed the outputs of others.\n{_WHY}",
            _fix_for(layer),
            modules=[] if layer is self.run.module else [path],
            severity="hint" if is_meant else None,
        )
        if not is_meant and not self.is_ignored(path):
            self.retire()


def _may_mix(module: nn.Module) -> bool:
    is_network = hasattr(module, "training_step") or sum(1 for _ in module.parameters()) > 1
    if not is_network and any(_SCORES_A_BATCH.search(b.__name__) for b in type(module).__mro__):
        return False
    return not all(map(_cannot_mix, module.modules()))


def _cannot_mix(layer: nn.Module) -> bool:
    """Whether this is one of torch's layers that keeps samples apart in eval mode."""
    if not type(layer).__module__.startswith("torch.nn.") or "forward" in vars(layer):
        return False
    if isinstance(layer, nn.Flatten):
        return layer.start_dim > 0
    return has_running_statistics(layer) or bool(_CANNOT_MIX.fullmatch(type(layer).__name__))


def _fix_for(layer: nn.Module) -> str:
    if isinstance(layer, _BatchNorm):
        return "keep running statistics, or use GroupNorm or LayerNorm."
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        if layer.batch_first:
            return "give it (batch, time, features), as its batch_first=True promises."
        return "build it with batch_first=True, or give it (time, batch, features)."
    if isinstance(layer, nn.Softmax | nn.LogSoftmax):
        return f"take the softmax over the classes, not over dim={layer.dim}."
    return (
        "look in its forward for a softmax, mean or maximum over the batch, or a view meant as a "
        "permute."
    )

"""What holds for every callback. One that is added to the exports is tested here unasked."""

import copy
import pickle
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.nn.modules import module as torch_module

import lit_guide.callbacks
from tests.callbacks.jobs import Plain, Steps, at, fit, loader
from tests.helpers import quiet_trainer, weights

EXPORTS = [getattr(lit_guide.callbacks, name) for name in lit_guide.callbacks.__all__]
CALLBACKS = [kind for kind in EXPORTS if issubclass(kind, pl.Callback)]
every_callback = pytest.mark.parametrize("kind", CALLBACKS)


class Net(nn.Module):
    """Random in training, with running statistics, a fast path and a layer left in eval mode."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.frozen = nn.BatchNorm1d(8).eval()
        self.attend = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, inputs):
        return self.head(self.attend(self.frozen(self.embed(inputs)).view(-1, 2, 4)).flatten(1))


def trace_of_runs(namespace, callbacks):
    """All that can be seen of a fit, a test, a second fit and a prediction."""
    pl.seed_everything(0, verbose=False)
    module = type("Job", (Steps, namespace.LightningModule), {})(Net())
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    trainer = quiet_trainer(
        namespace, callbacks=callbacks, enable_checkpointing=saves, gradient_clip_val=0.5
    )
    scores = []
    for epochs in (1, 2):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(module, loader(shuffle=True), loader(8))
        scores.append({name: score.item() for name, score in trainer.callback_metrics.items()})
        scores += trainer.test(module, loader(8), verbose=False)
    return {
        "scores": scores,
        "predictions": torch.cat(trainer.predict(module, loader(8))).tolist(),
        "weights": weights(module).tolist(),
        "modes": [layer.training for layer in module.modules()],
        "random": (torch.get_rng_state().tolist(), random.random(), np.random.random()),
    }


def hooks(module, also_global=True):
    holders = [vars(layer) for layer in module.modules()] + [vars(torch_module)] * also_global
    return [
        (name, key)
        for holder in holders
        for name, registry in holder.items()
        if "hooks" in name and isinstance(registry, dict)
        for key in registry
    ]


def test_the_exports_are_found():
    assert len(CALLBACKS) >= 6


@every_callback
@pytest.mark.parametrize("namespace", [pl, pytorch_lightning], ids=lambda n: n.__name__)
@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
def test_runs_are_bit_identical_with_and_without_it(kind, namespace):
    assert trace_of_runs(namespace, [kind()]) == trace_of_runs(namespace, [])


@pytest.mark.parametrize("sanity_steps", [0, 2])
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
def test_a_compiled_run_is_bit_identical_with_and_without_them_all(sanity_steps):
    def run(callbacks):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 3), nn.Dropout(), nn.BatchNorm1d(3).eval())
        module = Plain(torch.compile(net, backend="aot_eager"))
        fit(module, *callbacks, num_sanity_val_steps=sanity_steps)
        return weights(module).tolist(), torch.get_rng_state().tolist()

    assert run([kind() for kind in CALLBACKS]) == run([])


@every_callback
def test_it_can_be_copied_before_during_and_after_a_run_and_a_copy_does_nothing(kind):
    callback, module, copies = kind(), Plain(), []
    before = hooks(module)

    def take_copies(module):
        copies.extend([pickle.loads(pickle.dumps(callback)), copy.deepcopy(callback)])
        assert hooks(copy.deepcopy(module), also_global=False) == []

    take_copies(module)
    moments = ["on_validation_batch_start", "on_train_batch_start", "on_train_epoch_end"]
    fit(module, callback, *(at(hook, take_copies) for hook in moments))
    take_copies(module)
    assert hooks(module) == before
    assert fit(Plain(), copies[len(copies) // 2]).global_step == 4


@every_callback
@pytest.mark.parametrize("step", [None, "training_step", "validation_step"])
def test_it_leaves_no_hooks_behind_even_after_an_exception(kind, step):
    module = Plain()
    before = hooks(module)
    if step is None:
        fit(module, kind())
    else:
        module.net.append(nn.Linear(99, 1))
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            fit(module, kind(), num_sanity_val_steps=int(step == "validation_step"))
    assert hooks(module) == before
    assert torch._dynamo.eval_frame._stance.stance == "default"

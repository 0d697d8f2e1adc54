"""The callbacks that the module adds, and the hooks that users may override."""

from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    EarlyStopping,
    ModelCheckpoint,
    ModelSummary,
    RichModelSummary,
)
from torch.optim.lr_scheduler import StepLR

from lit_guide import ClassificationModule, GuideDataModule, GuideModule
from lit_guide.callbacks import Checkpoint, EpochReport, EvalModeAssertion, Guard, Summary
from tests.helpers import blobs, mlp, quiet_trainer, weights
from tests.module.jobs import classifier, fit, loader

EVERYTHING = {
    "enable_checkpointing": True,
    "enable_progress_bar": True,
    "enable_model_summary": True,
}
OURS = (Checkpoint, EpochReport, Summary, Guard)


def kinds(trainer):
    watched = (*OURS, ModelCheckpoint, ModelSummary)
    return sorted(type(c).__name__ for c in trainer.callbacks if isinstance(c, watched))


def test_the_four_are_added_once_in_place_of_lightnings_own():
    module = classifier()
    trainer = fit(module, loader(), loader(), **EVERYTHING)
    first = list(trainer.callbacks)
    trainer.test(module, loader(), ckpt_path="best")
    assert kinds(trainer) == ["Checkpoint", "EpochReport", "Guard", "Summary"]
    assert trainer.callbacks == first


@pytest.mark.parametrize(("switch", "kind"), list(zip([*EVERYTHING, "guard"], OURS, strict=True)))
def test_each_can_be_switched_off(switch, kind):
    options = {name: name != switch for name in EVERYTHING}
    trainer = fit(classifier(guard=switch != "guard"), loader(), loader(), **options)
    assert kinds(trainer) == sorted(other.__name__ for other in OURS if other is not kind)


@pytest.mark.parametrize("through_hook", [False, True])
@pytest.mark.parametrize(
    ("build", "replaces"),
    [
        (partial(Checkpoint, every_n_steps=2), Checkpoint),
        (partial(ModelCheckpoint, save_top_k=-1), Checkpoint),
        (EpochReport, EpochReport),
        (Summary, Summary),
        (ModelSummary, Summary),
        (RichModelSummary, Summary),
        (partial(Guard, raise_on=None), Guard),
        (EvalModeAssertion, None),
        (partial(EarlyStopping, "val_loss"), None),
    ],
)
def test_a_users_callback_is_kept_and_not_doubled(build, replaces, through_hook):
    brought = build()

    class Bringing(ClassificationModule):
        def configure_callbacks(self):
            return [*super().configure_callbacks(), brought] if through_hook else []

    callbacks = [] if through_hook else [brought]
    trainer = fit(Bringing(mlp(), 3), loader(), loader(), callbacks=callbacks, **EVERYTHING)
    expected = [kind for kind in OURS if kind is not replaces] + [type(brought)] * bool(replaces)
    assert any(callback is brought for callback in trainer.callbacks)
    assert kinds(trainer) == sorted(kind.__name__ for kind in expected)


def test_overriding_every_hook_without_super_changes_no_result():
    # These two hand on the batch, and these switch modes: they are not ours to stand in for.
    lightnings_work = ("_batch_transfer", "_model_eval", "_model_train", "on_gpu")
    hooks = [
        n for n in dir(LightningModule) if n.startswith("on_") and not n.endswith(lightnings_work)
    ]
    silent = dict.fromkeys(
        [*hooks, "setup", "teardown", "configure_callbacks"], lambda *_, **__: None
    )
    silent_data = dict.fromkeys(["setup", "teardown", "prepare_data"], lambda *_, **__: None)

    def run(module_class, data_class):
        scheduler = partial(StepLR, step_size=1)
        options = {"accumulate": 3, "clip_norm": 0.1, "seed": 1, "precision": "bf16-mixed"}
        module = module_class(mlp(dropout=0.5).eval(), 3, scheduler=scheduler, **options)
        trainer = quiet_trainer(max_epochs=2, **EVERYTHING)
        trainer.fit(module, data_class(blobs(), batch_size=5))
        saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
        stored = saved["lit_guide"]["seed"], saved["hyper_parameters"]
        return weights(module).tolist(), trainer.callback_metrics, kinds(trainer), stored

    overriding = type("Overriding", (ClassificationModule,), silent)
    overriding_data = type("OverridingData", (GuideDataModule,), silent_data)
    assert run(overriding, overriding_data) == run(ClassificationModule, GuideDataModule)


def test_the_callbacks_of_a_second_base_are_kept():
    stop = EarlyStopping("val_loss")

    class Stopping(GuideModule):
        def configure_callbacks(self):
            return [stop]

    class Both(ClassificationModule, Stopping):
        pass

    trainer = quiet_trainer()
    trainer.fit(Both(mlp(), 3), GuideDataModule(blobs()))
    assert stop in trainer.callbacks
    assert sum(isinstance(callback, Guard) for callback in trainer.callbacks) == 1


def test_a_mixins_configure_callbacks_changes_no_result():
    class Mixin:
        def configure_callbacks(self):
            return EarlyStopping("val_loss")

    class Mixed(Mixin, ClassificationModule):
        pass

    trainer = fit(Mixed(mlp(), 3, accumulate=5), loader(), loader())
    assert (trainer.global_step, len(trainer.early_stopping_callbacks)) == (1, 1)


def test_backbone_finetuning_adds_its_own_group():
    class Backboned(ClassificationModule):
        @property
        def backbone(self):
            return self.model[0]

    trainer = fit(Backboned(mlp(), 3), max_epochs=2, callbacks=[BackboneFinetuning(1)])
    assert [len(group["params"]) for group in trainer.optimizers[0].param_groups] == [2, 2]


@pytest.mark.parametrize("options", [{"fast_dev_run": True}, {"barebones": True}])
def test_debugging_modes_train_and_write_nothing(options, tmp_path):
    module = classifier()
    defaults = dict.fromkeys(EVERYTHING)
    quiet_trainer(**defaults, **options).fit(module, GuideDataModule(blobs()))
    assert not torch.equal(weights(module), weights(mlp()))
    assert list(tmp_path.iterdir()) == []

"""The rule mutable-default: each fault beside its sound twin, and what must stay quiet."""

import copy

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from tests.checks.jobs import Job, assert_named, assert_sound
from tests.helpers import blobs, mlp

RULE = "mutable-default"


def same(value):
    return value


def job_with_transforms(take):
    class Compose:
        def __init__(self, flips, steps=[]):  # noqa: B006
            self.steps = take(steps)
            if flips:
                self.steps.append(torch.neg)

    class Rows(Subset):
        def __init__(self, seed, flips):
            super().__init__(blobs(32, seed=seed), range(32))
            self.transform = Compose(flips)

    class Transforms(Job):
        def train_dataloader(self):
            return DataLoader(Subset(Rows(0, True), range(32)), batch_size=8, shuffle=True)

        def val_dataloader(self):
            return [DataLoader(Rows(1, False), batch_size=8)]

    return Transforms()


def job_with_options(take):
    class Records(Job):
        def __init__(self, *, options={"seen": []}):  # noqa: B006
            super().__init__()
            self.options = take(options)

        def on_train_epoch_end(self):
            if self.current_epoch == 2:
                self.options["seen"].append(self.global_step)

    return Records()


def job_with_layers(take):
    class Block(nn.Sequential):
        def __init__(self, layer=nn.Linear(4, 4), activation=nn.Tanh()):  # noqa: B008
            super().__init__(take(layer), activation)

    return Job(nn.Sequential(Block(), Block(), mlp()))


def test_a_transform_that_changed_its_default_before_the_run_is_named():
    finding = assert_named(RULE, lambda: job_with_transforms(same), where="Compose")
    assert "train_dataloader.dataset.dataset.transform.steps" in finding.message
    assert "val_dataloaders[0].dataset.transform.steps" in finding.message


def test_a_nested_change_late_in_the_run_is_named():
    assert_named(RULE, lambda: job_with_options(same), where="options")


def test_a_default_layer_that_two_blocks_train_is_named():
    assert_named(RULE, lambda: job_with_layers(same), where="net.1.0")


def test_defaults_that_are_copied_draw_nothing():
    for build in (job_with_transforms, job_with_options, job_with_layers):
        hints = assert_sound(lambda build=build: build(copy.deepcopy))
        assert RULE not in [hint.rule for hint in hints]


def test_a_default_that_never_changes_draws_a_hint():
    class Sized(Job):
        def __init__(self, widths=[8, -1, (2, 3)], options=dict(depth=2)):  # noqa: B006, C408
            super().__init__()
            self.widths, self.options = widths, options

    assert [hint.where for hint in assert_sound(Sized) if hint.rule == RULE] == ["widths"]


def test_a_shared_list_that_is_filled_and_cleared_is_named():
    class Collector:
        def __init__(self, items=[]):  # noqa: B006
            self.items = items

    class Collects(Job):
        def __init__(self):
            super().__init__()
            self.losses, self.sizes = Collector(), Collector()

        def validation_step(self, batch, batch_idx):
            self.sizes.items.append(len(batch[0]))

        def on_validation_epoch_end(self):
            self.sizes.items.clear()

    assert_named(RULE, Collects, where="shared with sizes.items")


def test_a_constructor_that_appends_is_named_without_its_source():
    names = {"__name__": "shell"}
    exec("class Steps:\n def __init__(s, steps=[]):\n  s.steps = steps; steps.append(1)", names)

    class Holds(Job):
        def __init__(self):
            super().__init__()
            self.first, self.second = names["Steps"](), names["Steps"]()

    assert_named(RULE, Holds, where="shared with second.steps")


def job_with_a_switch(take, stages):
    class Stage:
        def __init__(self, is_training, settings={"augments": False}):  # noqa: B006
            self.settings = take(settings)
            self.settings["augments"] = is_training

    job = Job()
    job.stages = [Stage(is_training) for is_training in stages]
    return job


def test_a_setting_that_the_last_instance_put_back_is_named():
    assert_named(RULE, lambda: job_with_a_switch(same, [True, False]), where="stages[1].settings")
    assert_sound(lambda: job_with_a_switch(dict, [True, False]))
    assert_sound(lambda: job_with_a_switch(same, [False]))

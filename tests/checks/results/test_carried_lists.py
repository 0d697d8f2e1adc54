"""The rule metric-carryover, on lists that are never cleared, and how their code is read."""

import runpy

import numpy as np
import pytest
import torch

from lit_guide.callbacks._guard.methods import definition_of
from tests.checks.jobs import Job, assert_named, assert_sound

RULE = "metric-carryover"


class EditsItsLogs(Job):
    def __init__(self):
        super().__init__()
        self.losses = []

    def validation_step(self, batch, batch_idx):
        self.losses.append(self.loss(batch))

    def on_validation_epoch_end(self):
        logs = {"val_loss": torch.stack(self.losses).mean(), "scratch": 0}
        logs.pop("scratch")
        self.log_dict(logs)


def test_an_edit_of_what_is_made_from_a_list_does_not_pass_for_trimming_it():
    assert_named(RULE, EditsItsLogs, where="losses")


class KeepsPreviews(Job):
    def __init__(self):
        super().__init__()
        self.kept = {"scores": [], "notes": [0.5]}

    def validation_step(self, batch, batch_idx):
        self.kept["scores"].append(self(batch[0]))


class LogsTheLatest(KeepsPreviews):
    def on_validation_epoch_end(self):
        self.log_dict({"latest": self.kept["scores"][-1].mean(), "note": max(self.kept["notes"])})


class LogsThemAll(KeepsPreviews):
    def on_validation_epoch_end(self):
        self.log("mean", torch.cat(self.kept["scores"]).mean())


def test_a_list_in_a_dict_is_named_only_if_all_of_it_is_read():
    assert_named(RULE, LogsThemAll, where="kept['scores']")
    assert_sound(LogsTheLatest)


def test_a_comment_at_the_margin_does_not_hide_a_methods_source(tmp_path):
    (tmp_path / "model.py").write_text("class A:\n    def f(self):\n# old\n        return 1\n")
    method = runpy.run_path(str(tmp_path / "model.py"))["A"].f
    assert definition_of(method).name == "f"


def test_a_file_that_was_edited_after_its_import_yields_no_other_method(tmp_path):
    file, method = tmp_path / "model.py", "    def {}(self):\n        return 1\n".format
    file.write_text(f"class A:\n{method('f')}")
    loaded = runpy.run_path(str(file))["A"].f
    file.write_text(f"class A:\n{method('added')}{method('f')}")
    assert definition_of(loaded) is None


def test_a_window_of_each_list_in_a_dict_is_sound():
    class Smoothed(Job):
        def __init__(self):
            super().__init__()
            self.values = {"loss": []}

        def validation_step(self, batch, batch_idx):
            self.values["loss"].append(self.loss(batch).item())

        def on_validation_epoch_end(self):
            self.log_dict({name: np.mean(kept[-100:]) for name, kept in self.values.items()})

    assert_sound(Smoothed)


def test_a_window_behind_a_bare_decorator_is_sound():
    def decorated(hook):
        return lambda self: hook(self)

    class Smoothed(EditsItsLogs):
        @decorated
        def on_validation_epoch_end(self):
            self.log("smoothed", torch.stack(self.losses[-20:]).mean())

    assert_sound(Smoothed)


def test_a_list_under_a_local_name_is_named_only_if_all_of_it_is_read():
    class Whole(KeepsPreviews):
        def on_validation_epoch_end(self):
            scores = self.kept["scores"]
            self.log("mean", torch.cat(scores).mean())

    class Window(KeepsPreviews):
        def on_validation_epoch_end(self):
            scores = self.kept["scores"]
            self.log("mean", torch.cat(scores[-4:]).mean())

    assert_named(RULE, Whole, where="kept['scores']")
    assert_sound(Window)


def test_a_key_may_be_an_attribute():
    class Staged(KeepsPreviews):
        stage = "scores"

        def on_validation_epoch_end(self):
            self.log("latest", self.kept[self.stage][-1].mean())

    assert_sound(Staged)


def test_a_list_that_is_only_saved_is_sound():
    class Saves(KeepsPreviews):
        def on_validation_epoch_end(self):
            self.log("latest", self.kept["scores"][-1].mean())
            torch.save(torch.cat(self.kept["scores"]), "scores.pt")

    assert_sound(Saves)


class Meter:
    def __init__(self):
        self.values = []

    def latest(self):
        return self.values[-1]

    def largest(self):
        return max(self.values)

    @property
    def spread(self):
        return float(np.std(self.values))


class Metered(Job):
    def __init__(self):
        super().__init__()
        self.meter = Meter()

    def validation_step(self, batch, batch_idx):
        self.meter.values.append(self.loss(batch).item())


class LogsTheLargest(Metered):
    def on_validation_epoch_end(self):
        self.log("largest", self.meter.largest())


class LogsTheSpread(Metered):
    def on_validation_epoch_end(self):
        self.log("spread", self.meter.spread)


@pytest.mark.parametrize("job", [LogsTheLargest, LogsTheSpread])
def test_a_helpers_list_is_named_if_its_method_reads_all_of_it(job):
    assert_named(RULE, job, where="meter.values")


def test_a_helpers_list_is_sound_if_the_methods_that_are_used_do_not():
    class Latest(Metered):
        def on_validation_epoch_end(self):
            self.log("latest", self.meter.latest())

    assert_sound(Latest)


def test_a_name_that_begins_with_save_need_not_be_an_export():
    class Keeps(Job):
        save_dir = "scores"

        def __init__(self):
            super().__init__()
            self.save_losses = []

        def validation_step(self, batch, batch_idx):
            self.save_losses.append(self.loss(batch).item())

        def on_validation_epoch_end(self):
            self.log(f"{self.save_dir}/largest", max(self.save_losses))

    assert_named(RULE, Keeps, where="save_losses")


def test_a_helper_may_be_read_in_a_comprehension():
    class Whole(Metered):
        def on_validation_epoch_end(self):
            self.log_dict({name: meter.largest() for name, meter in [("largest", self.meter)]})

    class Latest(Metered):
        def on_validation_epoch_end(self):
            self.log_dict({name: meter.latest() for name, meter in [("latest", self.meter)]})

    assert_named(RULE, Whole, where="meter.values")
    assert_sound(Latest)


def test_a_list_that_a_property_hands_over_may_be_sliced():
    class Handed(KeepsPreviews):
        @property
        def scores(self):
            return self.kept["scores"]

        def on_validation_epoch_end(self):
            self.log("latest", self.scores[-1].mean())

    assert_sound(Handed)


def write_scores(scores, place="scores.txt"):
    np.savetxt(place, scores)


def test_a_list_may_be_handed_to_a_function_that_writes_it():
    store = write_scores

    class ByName(Metered):
        def on_validation_epoch_end(self):
            self.log("latest", self.meter.latest())
            write_scores(self.meter.values)

    class ByPlace(Metered):
        save_path = "scores.txt"

        def on_validation_epoch_end(self):
            self.log("latest", self.meter.latest())
            store(self.meter.values, self.save_path)

    assert_sound(ByName)
    assert_sound(ByPlace)


def test_a_helper_may_pick_this_epochs_items_by_index():
    class Picks(Metered):
        def on_validation_epoch_start(self):
            self.first = len(self.meter.values)

        def on_validation_epoch_end(self):
            places = range(self.first, len(self.meter.values))
            self.log("largest", max(self.meter.values[place] for place in places))

    class PicksFromTheEnd(Metered):
        def on_validation_epoch_end(self):
            self.log("largest", max(self.meter.values[-back] for back in (1, 2)))

    assert_sound(Picks)
    assert_sound(PicksFromTheEnd)

"""The sentence on what to try first, and the rows that it goes by, for given times."""

from dataclasses import replace

import pytest
from lightning.pytorch import LightningDataModule

from lit_guide import GuideDataModule
from lit_guide._profiling import parts
from lit_guide._profiling.advice import first_thing_to_try
from lit_guide._profiling.costs import Costs, Layer, LayerCost, _merge_blocks
from lit_guide._profiling.parts import Part
from lit_guide._profiling.setting import Setting, _takes_workers
from lit_guide._profiling.split import Split

SETTING = Setting(
    device="cpu",
    accumulated_batches=1,
    workers=0,
    most_workers=7,
    queued_batches=0,
    has_workers_option=True,
    keeps_workers=True,
    optimizers=("AdamW",),
    could_fuse=True,
)
FORWARD = Part(parts.FORWARD)


def blocks(*seconds):
    return [LayerCost(Layer(f"net.{i}.norm", "Norm"), s, s) for i, s in enumerate(seconds)]


@pytest.mark.parametrize(
    ("ms", "changes", "words"),
    [
        ({parts.NEXT_BATCH: 30, FORWARD: 70}, {}, "--data.num_workers 4"),
        ({parts.NEXT_BATCH: 30, FORWARD: 70}, {"workers": 4}, "--data.num_workers 7"),
        ({parts.NEXT_BATCH: 30, FORWARD: 70}, {"workers": 7}, "cheaper to load"),
        ({parts.NEXT_BATCH: 30, FORWARD: 70}, {"workers": None}, "cheaper to load"),
        ({parts.LOADER_START: 50}, {"workers": 2, "keeps_workers": False}, "persistent_workers"),
        ({parts.TRANSFER: 50}, {}, "pin_memory"),
        ({parts.NEXT_BATCH: 10, FORWARD: 90}, {}, "90% of a step, so run `lit-guide tune`"),
        ({parts.UPDATE: 45, FORWARD: 55}, {}, "fused=True to AdamW"),
        ({Part(parts.OPTIMIZER, "gradient clipping"): 50}, {}, "make gradient clipping cheaper"),
        ({parts.NEXT_BATCH: 0.4, parts.UPDATE: 0.4, FORWARD: 0.4}, {}, "larger batch size"),
    ],
)
def test_the_advice_fits_the_times_and_the_job(ms, changes, words):
    split = Split({part: value / 1e3 for part, value in ms.items()}, 100, {}, {})
    costs = Costs([], blocks(1, 1, 1), 6, on_gpu=False)
    assert words in first_thing_to_try(split, costs, replace(SETTING, **changes))


@pytest.mark.parametrize(
    ("base", "constructor", "is_named"),
    [
        (GuideDataModule, lambda self, **options: None, True),
        (GuideDataModule, lambda self, folder="": None, False),
        (LightningDataModule, lambda self, num_workers=0: None, True),
        (LightningDataModule, lambda self, **options: None, False),
    ],
)
def test_the_option_for_workers_is_named_only_if_the_data_has_it(base, constructor, is_named):
    assert _takes_workers(type("Data", (base,), {"__init__": constructor})()) == is_named


def test_like_layers_of_numbered_blocks_share_a_row_unless_one_stands_out():
    assert list(_merge_blocks(blocks(2, 3, 2))) == [LayerCost(Layer("net.*.norm", "Norm"), 7, 7, 3)]
    assert list(_merge_blocks(blocks(2, 30))) == blocks(2, 30)

"""Each mistake in the data module's arguments gets a short error."""

import pytest
from torch.utils.data import DataLoader

from lit_guide import ClassificationModule, GuideDataModule
from tests.helpers import blobs, mlp, quiet_trainer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": blobs(0)}, "train dataset is empty"),
        ({"test": [blobs(), blobs(0)]}, "test dataset is empty"),
        ({"val": []}, "val dataset is empty"),
        ({"train": DataLoader(blobs())}, "Pass its dataset"),
        ({"train": "data/train"}, "a str, not a dataset"),
        ({"train": (sample for sample in blobs())}, "read only once"),
        ({"train": [blobs(), blobs()]}, "ConcatDataset"),
        ({"train": blobs().tensors}, "Pass TensorDataset"),
        ({"val_fraction": 1}, "val_fraction=1"),
        ({"val_fraction": -0.1}, "val_fraction=-0.1"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"eval_batch_size": 2.5}, "eval_batch_size=2.5"),
        ({"num_workers": -1}, "num_workers=-1"),
        ({"split_seed": None}, "split_seed=None"),
        ({"pin_memory": "yes"}, "pin_memory='yes'"),
        ({"train_transform": [abs]}, "train_transform must be something to call"),
        ({"sample_weights": [1, -1]}, "sample_weights is not valid"),
        ({"sample_weights": [0, 0]}, "sample_weights is not valid"),
        ({"sample_weights": [1, float("nan")]}, "sample_weights is not valid"),
        ({"train": blobs(4), "sample_weights": [1, 1]}, "2 values.*4 samples"),
    ],
)
def test_the_constructor_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        GuideDataModule(**options)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("fit", {"test": blobs()}, "has no train data"),
        ("fit", {"train": blobs(1)}, "can't be split"),
        ("fit", {"train": blobs(9), "drop_last": True}, "leaves no batch"),
        ("validate", {"train": blobs(), "val_fraction": 0}, "has no val data"),
        ("test", {"train": blobs()}, "has no test data"),
        ("predict", {"train": blobs()}, "has no predict data"),
    ],
)
def test_a_command_without_its_data_says_so(command, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(quiet_trainer(), command)(
            ClassificationModule(mlp(), 3), GuideDataModule(**options)
        )


def test_an_empty_dataset_from_load_is_refused():
    class Empty(GuideDataModule):
        def load(self, split):
            return blobs(0)

    with pytest.raises(ValueError, match="dataset is empty"):
        quiet_trainer().fit(ClassificationModule(mlp(), 3), Empty())

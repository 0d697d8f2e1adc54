"""Copies of nested batches, which the guard makes for its own forward passes."""

from collections import OrderedDict, UserDict
from collections.abc import MutableMapping

import pytest
import torch
from torch import nn

from lit_guide.callbacks._guard.nests import map_tensors
from tests.checks.jobs import Job, assert_sound
from tests.helpers import mlp


class Record(MutableMapping):
    """Keeps its items in a dict, which a shallow copy would share."""

    def __init__(self, items):
        self.fields = dict(items)

    def __getitem__(self, key):
        return self.fields[key]

    def __setitem__(self, key, value):
        self.fields[key] = value

    def __delitem__(self, key):
        del self.fields[key]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


@pytest.mark.parametrize("kind", [dict, OrderedDict, UserDict, Record])
def test_changing_a_copy_leaves_the_mapping_as_it_was(kind):
    ones = torch.ones(2)
    original = kind({"x": ones})
    changed = map_tensors(original, torch.neg)
    assert original["x"] is ones
    assert type(changed) is kind
    assert changed["x"].tolist() == [-1, -1]


def test_a_mapping_that_layers_pass_on_keeps_its_graph():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def forward(self, record):
            return self.layers(record["x"])

    class TwoParts(Job):
        def __init__(self):
            super().__init__(mlp(outputs=4))
            self.head = Head()

        def loss(self, batch):
            record = Record({"x": self.net(batch[0])})
            return nn.functional.cross_entropy(self.head(record) + record["x"][:, :3], batch[1])

    assert_sound(TwoParts)

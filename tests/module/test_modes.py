"""Which parts are put in train mode at the start of fit."""

import pytest
import torch
from torch import nn

from tests.module.jobs import AtEachStep, classifier, fit, loader, table_row

pytestmark = pytest.mark.filterwarnings("ignore:Found .* in eval mode")


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())


def in_eval_mode_while_training(module):
    """The same at every step, so also after validation."""
    spy = AtEachStep(lambda _, m: [n for n, part in m.model.named_modules() if not part.training])
    fit(module, loader(), loader(), max_epochs=2, callbacks=[spy])
    assert all(seen == spy.seen[0] for seen in spy.seen)
    return spy.seen[0]


def test_a_pretrained_part_in_eval_mode_trains_with_dropout_on(capsys):
    network = nn.Sequential(block().eval(), nn.Linear(4, 3))
    assert in_eval_mode_while_training(classifier(network)) == []
    assert table_row(capsys.readouterr().out, "train mode")[0] == "model.0"


def test_a_module_that_is_wholly_in_eval_mode_is_woken():
    assert in_eval_mode_while_training(classifier().eval()) == []


def test_its_frozen_norm_layers_stay_in_eval_mode():
    network = nn.Sequential(block(), block(), nn.Linear(4, 3)).eval()
    network[0][1].requires_grad_(False)
    assert in_eval_mode_while_training(classifier(network)) == ["0.1"]
    assert torch.equal(network[0][1].running_mean, torch.zeros(4))
    assert network[1][1].running_mean.any()


def test_a_frozen_part_stays_in_eval_mode():
    network = nn.Sequential(block().eval().requires_grad_(False), nn.Linear(4, 3))
    assert in_eval_mode_while_training(classifier(network)) == ["0", "0.0", "0.1", "0.2"]


def test_a_single_layer_in_eval_mode_stays_so(capsys):
    network = nn.Sequential(block(), nn.Linear(4, 3))
    network[0][1].eval()
    network[0][2].eval()
    assert in_eval_mode_while_training(classifier(network)) == ["0.1", "0.2"]
    assert "train mode" not in capsys.readouterr().out


def test_nothing_is_put_into_eval_mode():
    network = nn.Sequential(block().requires_grad_(False), nn.Linear(4, 3))
    assert in_eval_mode_while_training(classifier(network)) == []

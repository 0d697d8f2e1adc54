"""The guard's one read per step sees every kind of gradient, and changes none."""

import pytest
import torch
from torch import nn

from lit_guide.callbacks.checks.gradients.finite_flag import FiniteFlag

KINDS = {
    "float32": lambda values: values,
    "bfloat16": lambda values: values.bfloat16(),
    "float64": lambda values: values.double(),
    "transposed": lambda values: values.T,
    "expanded": lambda values: values[:1].expand(3, -1),
    "complex": lambda values: values.cfloat(),
    "sparse": lambda values: values.to_sparse(),
}


def optimizer_with(*gradients):
    parameters = [nn.Parameter(torch.zeros(each.shape, dtype=each.dtype)) for each in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return torch.optim.SGD(parameters)


@pytest.mark.parametrize("kind", KINDS)
def test_each_step_is_judged_by_its_own_gradients(kind):
    flag, values = FiniteFlag(), [1.0, torch.nan, 2.0, -torch.inf, 3.0]
    steps = (KINDS[kind](torch.tensor([[0.5, value], [1.0, 2.0]])) for value in values)
    verdicts = [flag.is_surely_finite(optimizer_with(torch.ones(2), step)) for step in steps]
    assert verdicts == [True, False, True, False, True]


def test_gradients_keep_their_bits_and_versions():
    gradient = torch.tensor([-0.0, 1e-45, 3e38, 0.1])
    bits, version = gradient.view(torch.int32).clone(), gradient._version
    assert FiniteFlag().is_surely_finite(optimizer_with(gradient))
    assert torch.equal(gradient.view(torch.int32), bits)
    assert gradient._version == version

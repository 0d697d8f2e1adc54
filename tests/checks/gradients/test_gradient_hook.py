"""A removed hook leaves a parameter as it was found."""

import torch

from lit_guide.callbacks.checks.gradients.gradient_hook import GradientHook


def test_the_table_of_hooks_goes_with_the_last_hook_and_a_later_hook_works():
    weight, seen = torch.nn.Parameter(torch.ones(())), []
    GradientHook(weight, seen.append).remove()
    assert weight._backward_hooks is None
    weight.register_hook(lambda gradient: 2 * gradient)
    (3 * weight).backward()
    assert (weight.grad, seen) == (6, [])


def test_the_users_own_hook_stays():
    weight = torch.nn.Parameter(torch.ones(()))
    weight.register_hook(lambda gradient: 2 * gradient)
    GradientHook(weight, print).remove()
    (3 * weight).backward()
    assert weight.grad == 6

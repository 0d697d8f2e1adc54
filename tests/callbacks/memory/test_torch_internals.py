"""The private parts of torch that the memory report reads."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from lit_guide.callbacks._memory import internals


def test_nodes_are_numbered_in_order_and_leaves_are_not():
    number = internals.next_node_number()
    node = torch.ones(2, requires_grad=True).exp().grad_fn
    assert internals.node_number(node) == number
    assert internals.node_number(node.next_functions[0][0]) is None


def test_a_node_shows_what_it_saved_until_the_backward_pass():
    result = torch.ones(2, requires_grad=True).exp()
    assert internals.can_read_graphs()
    assert [t.data_ptr() for t in internals.saved_by(result.grad_fn)] == [result.data_ptr()]
    result.sum().backward()
    assert not list(internals.saved_by(result.grad_fn))


def test_a_checkpointed_node_shows_the_input_and_does_not_run_again():
    inputs, forwards = torch.ones(2, requires_grad=True), []

    def block(x):
        forwards.append(internals.is_plain_forward())
        return x.exp()

    result = checkpoint(block, inputs, use_reentrant=False)
    # Older releases of torch save an empty tensor beside it.
    saved = [t.data_ptr() for t in internals.saved_by(result.grad_fn) if t.numel()]
    assert saved == [inputs.data_ptr()]
    result.sum().backward()
    assert forwards == [True, False]


def test_hooks_are_refused_under_other_hooks_and_under_torch_func():
    answers = [internals.may_hook_saved_tensors()]
    with torch.autograd.graph.save_on_cpu():
        answers.append(internals.may_hook_saved_tensors())
    torch.func.grad(lambda x: answers.append(internals.may_hook_saved_tensors()) or x)(
        torch.ones(())
    )
    assert answers == [True, False, False]


def test_what_is_unobserved_reaches_no_mode():
    class Refuses(TorchFunctionMode):
        def __torch_function__(self, *_):
            raise AssertionError

    tensor = torch.ones(4)
    view = tensor[1:]
    with Refuses(), internals.unobserved():
        assert internals.base_of(view) is internals.base_of(tensor) is tensor


@pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")
@pytest.mark.parametrize(
    ("layout", "sizes"),
    [(torch.sparse_coo, [6, 3]), (torch.sparse_csr, [4, 3, 3]), (torch.sparse_csc, [4, 3, 3])],
)
def test_a_sparse_tensor_is_made_of_indices_and_values(layout, sizes):
    inner = internals.inner_tensors(torch.eye(3).to_sparse(layout=layout))
    assert [tensor.numel() for tensor in inner] == sizes


def test_a_jagged_tensor_is_made_of_values_and_offsets():
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(5)], layout=torch.jagged)
    assert [tensor.numel() for tensor in internals.inner_tensors(jagged)][:2] == [7, 3]


@pytest.mark.usefixtures("fresh_compiler")
def test_compiling_is_announced_only_inside_the_block():
    events = []
    with internals.around_compiling(lambda: events.append("start"), lambda: events.append("end")):
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))
    assert events == ["start", "end"]


def test_allocations_are_not_recorded_unasked():
    assert not internals.records_allocations()

"""Finds the tensors that one batch saves for the backward pass.

It reads the autograd graph. Saved-tensor hooks around the whole step would be simpler, but they
make `torch.func` raise, displace the user's own, and turn off the check for in-place changes.
"""

import weakref
from bisect import bisect_right
from collections import Counter
from itertools import chain, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from lit_guide.callbacks._memory import internals
from lit_guide.callbacks._memory.breakdown import OUTSIDE, labels_of
from lit_guide.callbacks._memory.sizes import storages_of, tensors_of


class Activations:
    """Follows one batch, and keeps none of its tensors alive.

    A storage counts once, for the module that saved it first, and for as long as it exists. So a
    step with several backward passes is judged by the moment at which it held most.
    """

    def __init__(self, root: nn.Module, batch: Any, device: torch.device) -> None:
        self._root, self._device = root, device
        self._labels = labels_of(root)
        self._running = [OUTSIDE]
        # From the node with each number on, the module beside it was the innermost one running.
        self._numbers, self._owners = [0], [OUTSIDE]
        self._visited: set[int] = set()
        self._known: dict[int, weakref.ref[Any]] = {}
        self._held: Counter[str] = Counter()
        self._most: Counter[str] = Counter()
        self._may_be_at_most = False
        self._packing: Any = None
        self._has_lazy_layers = False
        self._leave_out_weights()
        # A batch may be a slice of the whole dataset.
        self._batch_bytes: Counter[int] = Counter()
        for _, tensor in tensors_of(batch):
            for storage, part in storages_of(tensor):
                self._batch_bytes[id(storage)] += part.numel() * part.element_size()

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._running.append(self._labels.get(module, self._running[-1]))
        self._mark()
        is_inplace = vars(module).get("inplace") is True and not module._modules
        # What an in-place layer saves of a view is hidden in the graph, inside a CopySlices node.
        is_hidden = is_inplace and args and isinstance(args[0], Tensor) and _is_view(args[0])
        if is_hidden and self._packing is None and internals.may_hook_saved_tensors():
            self._packing = torch.autograd.graph.saved_tensors_hooks(self._pack, lambda x: x)
            self._packing.__enter__()

    def leave(self, output: Any) -> None:
        self.close()
        if len(self._running) > 1:
            self._running.pop()
        self._mark()
        self.follow(output)

    def follow(self, result: Any) -> None:
        """Counts what the graphs behind these tensors have saved, as far as it is new."""
        if not internals.can_read_graphs():
            return
        # Views save nothing, and asking one for its node may make a new one.
        waiting = [internals.base_of(tensor).grad_fn for _, tensor in tensors_of(result)]
        found = {}
        while waiting:
            node: Any = waiting.pop()
            number = None if node is None else internals.node_number(node)
            if number is not None and number not in self._visited:
                self._visited.add(number)
                found[number] = node
                waiting.extend(source for source, _ in node.next_functions)
        if found and self._has_lazy_layers:
            self._leave_out_weights()
        for number in sorted(found):
            owner = self._owners[bisect_right(self._numbers, number) - 1]
            if owner == OUTSIDE and found[number].name() == "CompiledFunctionBackward":
                owner = self._owner_of_compiled(found[number])
            for tensor in internals.saved_by(found[number]):
                self._count(tensor, owner)

    def most_held(self) -> Counter[str]:
        """Bytes by module."""
        if self._may_be_at_most and self._held.total() > self._most.total():
            self._most = +self._held
        self._may_be_at_most = False
        return self._most

    def close(self) -> None:
        packing, self._packing = self._packing, None
        if packing is not None:
            packing.__exit__()

    def _mark(self) -> None:
        self._numbers.append(internals.next_node_number())
        self._owners.append(self._running[-1])

    def _pack(self, tensor: Tensor) -> Tensor:
        with internals.unobserved():
            self._count(tensor, self._running[-1])
            return tensor.detach()

    def _leave_out_weights(self) -> None:
        weights = list(chain(self._root.parameters(), self._root.buffers()))
        self._has_lazy_layers = any(map(nn.parameter.is_lazy, weights))
        for tensor in weights:
            for storage, _ in storages_of(tensor):
                if not self._is_known(storage):
                    self._known[id(storage)] = weakref.ref(storage)

    def _is_known(self, storage: torch.UntypedStorage) -> bool:
        known = self._known.get(id(storage))
        return known is not None and known() is storage

    def _count(self, tensor: Tensor, owner: str) -> None:
        if isinstance(internals.base_of(tensor), nn.Parameter):
            return
        for storage, part in storages_of(tensor):
            if self._is_known(storage) or part.device.type != self._device.type:
                continue
            # Single numbers, such as the one that Lightning divides the loss by.
            if storage.nbytes() <= 8:
                continue
            size = min(storage.nbytes(), self._batch_bytes.get(id(storage), storage.nbytes()))

            def release(_: object, size: int = size) -> None:
                self.most_held()
                self._held[owner] -= size

            self._known[id(storage)] = weakref.ref(storage, release)
            self._held[owner] += size
            self._may_be_at_most = True

    def _owner_of_compiled(self, node: Any) -> str:
        """Compiled code calls no modules, so it is named for the one that has all its weights."""
        used = {id(getattr(source, "variable", None)) for source, _ in node.next_functions}
        paths = [n.split(".")[:-1] for n, p in self._root.named_parameters() if id(p) in used]
        levels = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
        parent = self._root.get_submodule(".".join(names[0] for names in levels))
        return self._labels.get(parent, OUTSIDE)


def _is_view(tensor: Tensor) -> bool:
    return internals.base_of(tensor) is not tensor

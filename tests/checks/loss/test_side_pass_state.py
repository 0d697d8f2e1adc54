"""Wherever a forward pass keeps its state, the guard's own passes leave that as it was."""

import importlib
import io
import itertools
import queue
import random
import sys
import weakref
from collections import ChainMap, OrderedDict, UserDict
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from tests.checks.jobs import assert_named, assert_sound
from tests.checks.loss.scored import Scored
from tests.helpers import mlp

TOTAL = 0
HISTORY = []
# A script's globals may be called like anything that a forward pass takes from an object.
body = data = DataLoader([0])


class Counter:
    def __init__(self):
        self.count = 0

    def __call__(self):
        self.count += 1
        return self.count

    __next__ = advance = __call__


class Slotted:
    __slots__ = ("count",)

    def __call__(self):
        self.count = getattr(self, "count", 0) + 1
        return self.count


class CountingLayer(nn.Module):
    count = 0
    forward = Counter.advance


def on_a_class():
    class Shared:
        count = 0

        @classmethod
        def advance(cls):
            cls.count += 1
            return cls.count

    return Shared.advance


def in_a_constructor():
    class Numbered:
        made = 0

        def __init__(self):
            Numbered.made += 1

    return lambda: Numbered().made


def in_a_cell():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def in_a_global():
    def advance():
        global TOTAL
        TOTAL += 1
        return TOTAL

    globals()["TOTAL"] = 0
    return advance


def in_a_global_list():
    HISTORY.clear()
    return lambda: HISTORY.append(0) or len(HISTORY)


def import_by_statement():
    import run_state

    run_state.count += 1
    return run_state.count


def import_by_name():
    state = importlib.import_module("run_state")
    state.count += 1
    return state.count


def import_from_a_parent():
    from ..run_state import counter

    return counter()


def in_an_imported_module(advance, name="run_state"):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(count=0, counter=Counter())
    return advance


def in_a_layer_that_the_pass_builds():
    counter = Counter()

    class Drawn(nn.Module):
        def __init__(self):
            super().__init__()
            self.number = counter()

    return lambda: Drawn().number


def in_a_weak_dict():
    counters = weakref.WeakKeyDictionary({Counter: Counter()})
    return lambda: counters[Counter]()


def on_a_function():
    def advance():
        advance.count += 1
        return advance.count

    advance.count = 0
    return advance


def behind_a_decorator():
    return torch.no_grad()(in_a_cell())


def behind_a_weak_reference():
    HISTORY[:] = [Counter()]
    reference = weakref.ref(HISTORY[0])
    return lambda: reference()()


def behind_a_weak_proxy():
    HISTORY[:] = [Counter()]
    return holding(weakref.proxy(HISTORY[0]), lambda counter: counter.advance())


def in_globals_by_name():
    def advance():
        globals()["TOTAL"] += 1
        return globals()["TOTAL"]

    globals()["TOTAL"] = 0
    return advance


def in_a_caches_order(kind):
    def rotate(cache):
        oldest = next(iter(cache))
        cache[oldest] = cache.pop(oldest)
        return oldest

    return holding(kind.fromkeys(range(7)), rotate)


def reseeding():
    generator = torch.Generator().manual_seed(1)
    return lambda: generator.manual_seed(generator.initial_seed() + 1).initial_seed()


def holding(value, use):
    return lambda: use(value)


KEPT = {
    "callable": Counter,
    "bound method": lambda: Counter().advance,
    "slots": Slotted,
    "class": on_a_class,
    "constructor": in_a_constructor,
    "cell": in_a_cell,
    "global": in_a_global,
    "global list": in_a_global_list,
    "imported module": lambda: in_an_imported_module(import_by_statement),
    "imported by name": lambda: in_an_imported_module(import_by_name),
    "parent package": lambda: in_an_imported_module(import_from_a_parent, "tests.checks.run_state"),
    "layer that the pass builds": in_a_layer_that_the_pass_builds,
    "weak dict": in_a_weak_dict,
    "function attribute": on_a_function,
    "decorated": behind_a_decorator,
    "weak reference": behind_a_weak_reference,
    "weak proxy": behind_a_weak_proxy,
    "global by name": in_globals_by_name,
    "dict's order": lambda: in_a_caches_order(dict),
    "ordered dict's order": lambda: in_a_caches_order(OrderedDict),
    "user dict": lambda: holding(UserDict(a=[Counter()]), lambda nest: nest["a"][0]()),
    "chain map": lambda: holding(ChainMap({"a": [Counter()]}), lambda nest: nest["a"][0]()),
    "default argument": lambda: lambda counter=Counter(): counter(),  # noqa: B008
    "partial": lambda: partial(Counter.advance, Counter()),
    "list's method": lambda: list(range(200)).pop,
    "numpy generator": lambda: holding(np.random.default_rng(0), lambda rng: rng.random()),
    "python generator": lambda: random.Random(0).random,
    "torch generator": reseeding,
    "unregistered layer": lambda: holding([CountingLayer()], lambda layers: layers[0]()),
    "own iterator": lambda: holding(Counter(), next),
    "deep nest": lambda: holding(
        {"a": [SimpleNamespace(b=({"c": [Counter()]},))]}, lambda nest: nest["a"][0].b[0]["c"][0]()
    ),
}


def closed_file():
    with io.StringIO() as file:
        return lambda: int(file.closed)


class OwnsALoader(nn.Module):
    def __init__(self):
        super().__init__()
        self.data = self.unlabelled = data

    def forward(self):
        return int(isinstance(self, OwnsALoader))


HARMLESS = {
    "closed file": closed_file,
    "standard error": lambda: holding(sys.stderr, lambda stream: stream.write("")),
    "progress bar": lambda: lambda: sum(tqdm(range(2), disable=True)),
    "system generator": lambda: holding(random.SystemRandom(), lambda rng: rng.randrange(1)),
    "loader that only a constructor names": OwnsALoader,
}


def filled_queue():
    numbers = queue.Queue()
    for number in range(200):
        numbers.put(number)
    return numbers.get


OPAQUE = {
    "cycle": lambda: holding(itertools.cycle(range(7)), next),
    "generator": lambda: holding((number for number in range(200)), next),
    "iterator's method": lambda: itertools.count().__next__,
    "loader's iterator": lambda: holding(
        iter(DataLoader(torch.arange(200.0), batch_size=None)), next
    ),
    "queue": filled_queue,
}


class Tempered(nn.Module):
    def __init__(self, draw, dim=1):
        super().__init__()
        self.body, self.draw, self.dim = mlp(), draw, dim

    def forward(self, inputs):
        return self.body(inputs.softmax(self.dim)) / (1 + self.draw() % 7)


@pytest.fixture(autouse=True)
def no_module_left_behind():
    yield
    sys.modules.pop("run_state", None)
    sys.modules.pop("tests.checks.run_state", None)


@pytest.mark.parametrize("place", KEPT)
def test_state_is_put_back_and_mixing_is_still_named(place, capsys):
    assert_sound(lambda: Scored(net=Tempered(KEPT[place]())), max_epochs=1)
    assert "Not fully checked" not in capsys.readouterr().out
    assert_named("batch-mixing", lambda: Scored(net=Tempered(KEPT[place](), 0)), max_epochs=1)


@pytest.mark.parametrize("source", HARMLESS)
def test_what_changes_no_result_does_not_stop_the_probe(source):
    assert_named("batch-mixing", lambda: Scored(net=Tempered(HARMLESS[source](), 0)), max_epochs=1)


@pytest.mark.parametrize("source", OPAQUE)
def test_what_cannot_be_put_back_is_left_alone_and_the_summary_says_so(source, capsys):
    assert_sound(lambda: Scored(net=Tempered(OPAQUE[source]())), max_epochs=1)
    assert "Not fully checked, because a forward pass uses" in capsys.readouterr().out


def test_an_iterator_that_only_the_step_uses_does_not_stop_the_probe():
    class SemiSupervised(Scored):
        def __init__(self):
            super().__init__()
            self.unlabelled = itertools.count()

        def forward(self, inputs):
            return self.net(inputs.softmax(0))

        def training_step(self, batch, batch_idx):
            return self.loss(batch) / (1 + next(self.unlabelled))

    assert_named("batch-mixing", SemiSupervised, max_epochs=1)


def test_an_object_that_is_passed_to_forward_is_put_back():
    class Cached(Scored):
        def __init__(self):
            super().__init__(net=Reader())
            self.cache = SimpleNamespace(length=0)

        def loss(self, batch):
            return self.formula(self.net(batch[0], self.cache), batch[1]) / self.cache.length

    class Reader(Tempered):
        def __init__(self):
            super().__init__(draw=None)

        def forward(self, inputs, cache):
            cache.length += 1
            return self.body(inputs)

    assert_sound(Cached, max_epochs=1)


def test_a_callback_that_forward_reaches_through_the_trainer_is_put_back():
    class Annealer(Counter, Callback):
        pass

    class Annealed(Scored):
        def forward(self, inputs):
            (annealer,) = (c for c in self.trainer.callbacks if isinstance(c, Annealer))
            return self.net(inputs) / annealer.advance()

        def trainer_options(self):
            return {"callbacks": [Annealer()]}

    assert_sound(Annealed, max_epochs=1)

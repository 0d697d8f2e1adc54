"""Using the result: load_weights and load_from_checkpoint."""

import enum
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD

from lit_guide import ClassificationModule, GuideDataModule, GuideModule, load_weights
from tests.helpers import blobs, mlp, quiet_trainer, weights
from tests.module.jobs import classifier, fit, loader


def checkpoint_of(module):
    return fit(module, enable_checkpointing=True).checkpoint_callback.last_model_path


def compiled(network):
    return torch.compile(network, backend="aot_eager")


@pytest.mark.parametrize("into", [lambda network: network, compiled])
@pytest.mark.parametrize("trained", ["eager", "option", "wrapper"])
def test_weights_load_whether_or_not_either_side_is_compiled(trained, into):
    network = mlp()
    module = classifier(
        compiled(network) if trained == "wrapper" else network,
        compile=trained == "option" and "aot_eager",
        optimizer=partial(SGD, lr=0.1),
    )
    path = checkpoint_of(module)
    assert torch.equal(weights(load_weights(into(mlp(seed=1)), path)), weights(network))
    loaded = ClassificationModule.load_from_checkpoint(path, model=into(mlp(seed=1)))
    assert torch.equal(weights(loaded), weights(network))
    assert loaded.num_classes == 3


def test_weights_that_do_not_fit_leave_the_network_as_it_was():
    network = mlp(outputs=5, seed=1)
    with pytest.raises(ValueError, match=r"3\.weight is \[3, 8\] in the file but \[5, 8\] here"):
        load_weights(network, checkpoint_of(classifier()))
    assert torch.equal(weights(network), weights(mlp(outputs=5, seed=1)))


@pytest.mark.parametrize(
    "load",
    [partial(load_weights, mlp()), partial(ClassificationModule.load_from_checkpoint, model=mlp())],
)
def test_a_missing_damaged_or_foreign_file_is_named(load):
    with pytest.raises(FileNotFoundError, match=r"nothing\.ckpt does not exist"):
        load("nothing.ckpt")
    Path("cut.ckpt").write_bytes(Path(checkpoint_of(classifier())).read_bytes()[:900])
    with pytest.raises(ValueError, match=r"cut\.ckpt is damaged"):
        load("cut.ckpt")
    torch.save(mlp().state_dict(), "bare.pt")
    with pytest.raises(ValueError, match="not a Lightning checkpoint"):
        load("bare.pt")


def test_what_a_checkpoint_cannot_hold_is_asked_for():
    path = checkpoint_of(classifier(loss=nn.CrossEntropyLoss(label_smoothing=0.1)))
    with pytest.raises(ValueError, match=r"load_from_checkpoint\(path, model=\.\.\.\)"):
        ClassificationModule.load_from_checkpoint(path, loss=None)
    with pytest.warns(UserWarning, match="its own `loss`"):
        ClassificationModule.load_from_checkpoint(path, model=mlp())


class Colour(enum.Enum):
    RED = 1


class Own(GuideModule):
    def __init__(self, width, folder="", colour=None, saves=False, **options):
        super().__init__(lr=0.01, **options)
        if saves:
            self.save_hyperparameters()
        self.folder = folder
        self.network = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 3))

    def step(self, batch):
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])


@pytest.mark.parametrize("saves", [False, True])
def test_a_subclass_is_rebuilt_from_its_own_plain_arguments(saves):
    module = Own(np.int64(5), Path("data"), Colour.RED, saves, optimizer=SGD, accumulate=2, seed=3)
    path = checkpoint_of(module)
    state = torch.get_rng_state()
    loaded = Own.load_from_checkpoint(path, colour=Colour.RED)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(weights(loaded), weights(module))
    assert (loaded.folder, fit(loaded, loader(32)).global_step) == ("data", 2)


def test_load_weights_finds_a_subclasss_network():
    module = Own(5)
    network = load_weights(Own(5).network, checkpoint_of(module))
    assert torch.equal(weights(network), weights(module))


def test_a_data_modules_saved_arguments_do_not_make_the_checkpoint_unloadable():
    class Rooted(GuideDataModule):
        def __init__(self, root, colour):
            super().__init__(blobs())
            self.save_hyperparameters()

    module, trainer = classifier(), quiet_trainer(enable_checkpointing=True)
    trainer.fit(module, Rooted(Path("data"), Colour.RED))
    network = load_weights(mlp(seed=1), trainer.checkpoint_callback.best_model_path)
    assert torch.equal(weights(network), weights(module))

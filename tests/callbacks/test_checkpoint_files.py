"""Reading checkpoints: damaged ones, and those of other format versions."""

import shutil
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from lit_guide import ClassificationModule, load_weights
from lit_guide.callbacks import Checkpoint
from tests.callbacks.jobs import Plain, Scripted, fit, loader, saved_step
from tests.helpers import REPOSITORY, blobs, mlp, quiet_trainer, weights

# last.ckpt of ClassificationModule(mlp(), 3, lr=0.01, seed=0), after one epoch of `fit`. It stands
# for the files that users have, so it is never written again: a new format gets a new file.
FORMAT_1 = REPOSITORY / "tests" / "fixtures" / "format_1.ckpt"


def truncate(path):
    path.write_bytes(path.read_bytes()[:-200])


def flip_a_bit_of_a_weight(path):
    weight = torch.load(path)["state_dict"]["model.0.weight"]
    content = bytearray(path.read_bytes())
    content[content.index(weight.numpy().tobytes())] ^= 1
    path.write_bytes(content)


def rewritten(**entries):
    return lambda path: torch.save({**torch.load(path), **entries}, path)


def resume(path):
    fit(ClassificationModule(mlp(), 3), Checkpoint(), max_epochs=2, ckpt_path=path)


def evaluate_plain(path):
    trainer = quiet_trainer(callbacks=[Checkpoint()], enable_checkpointing=True)
    trainer.test(Plain(), loader(), ckpt_path=path)


def rebuild(path):
    return ClassificationModule.load_from_checkpoint(path, model=mlp(seed=1))


def fill_network(path):
    return load_weights(mlp(seed=1), path)


@pytest.mark.parametrize("read", [resume, evaluate_plain, rebuild, fill_network])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "does not exist"),
        (truncate, "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (flip_a_bit_of_a_weight, "is damaged"),
        (rewritten(lit_guide={"format_version": 2}), "format version 2.*Upgrade lit-guide"),
        (rewritten(extra=Fraction(1, 2)), "holds a fractions.Fraction"),
    ],
    ids=["missing", "truncated", "empty", "bit flipped", "newer", "not plain"],
)
def test_a_file_that_cannot_be_trusted_is_refused_by_name(read, spoil, message):
    path = Path(shutil.copy(FORMAT_1, "model.ckpt"))
    spoil(path)
    with pytest.raises(ValueError, match=f"model.ckpt.*{message}"):
        read(path)


def test_a_bare_state_dict_is_told_from_a_checkpoint():
    torch.save(mlp().state_dict(), "weights.pt")
    for read in (resume, fill_network):
        with pytest.raises(ValueError, match="is not a Lightning checkpoint"):
            read("weights.pt")


def test_a_trusted_file_may_hold_any_object():
    fit(Plain(), Checkpoint("run"))
    rewritten(extra=Fraction(1, 2))("run/last.ckpt")
    trainer = quiet_trainer(callbacks=[Checkpoint()], enable_checkpointing=True, max_epochs=2)
    trainer.fit(Plain(), loader(), loader(), ckpt_path="run/last.ckpt", weights_only=False)
    assert trainer.global_step == 8


def test_a_resumed_run_replaces_its_truncated_best():
    fit(Scripted(1), Checkpoint("run"))
    truncate(Path("run/best.ckpt"))
    fit(Scripted(2), Checkpoint("run"), max_epochs=2, ckpt_path="last")
    assert saved_step("run/best.ckpt") == 8


def test_new_files_carry_the_format_version_and_load_without_running_code():
    fit(Scripted(0.25), Checkpoint("run"))
    ours = torch.load("run/best.ckpt", weights_only=True)["lit_guide"]
    assert ours["format_version"] == 1
    assert ours["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert (ours["run"]["monitor"], ours["run"]["best_score"]) == ("val_loss", 0.25)


@pytest.mark.parametrize("read", [rebuild, fill_network])
def test_format_1_gives_its_weights(read):
    stored = torch.load(FORMAT_1)
    assert stored["lit_guide"]["format_version"] == 1
    expected = torch.cat([value.double().flatten() for value in stored["state_dict"].values()])
    assert torch.equal(weights(read(FORMAT_1)), expected)


def test_format_1_gives_its_arguments():
    module = rebuild(FORMAT_1)
    assert (module.num_classes, module.lr) == (3, 0.01)


def test_format_1_resumes_with_its_optimizer_state():
    Path("run").mkdir()
    shutil.copy(FORMAT_1, "run/last.ckpt")
    module = ClassificationModule(mlp(seed=1), 3, lr=0.01)
    fit(module, Checkpoint("run"), max_epochs=2, ckpt_path="last")

    stored, network = torch.load(FORMAT_1), mlp()
    network.load_state_dict({k.removeprefix("model."): v for k, v in stored["state_dict"].items()})
    optimizer = torch.optim.AdamW(network.parameters())
    optimizer.load_state_dict(stored["optimizer_states"][0])
    for inputs, labels in DataLoader(blobs(16), batch_size=4):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs), labels).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
    torch.testing.assert_close(weights(module), weights(network), atol=1e-6, rtol=0)
    assert saved_step("run/last.ckpt") == 8

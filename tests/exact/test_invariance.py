"""The same results for any split into batches, workers and processes."""

import copy
from functools import partial

import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset
from torchmetrics import CatMetric, MeanMetric, PearsonCorrCoef
from torchmetrics.classification import MulticlassAUROC

from lit_guide import ClassificationModule, GuideDataModule, RegressionModule
from tests.exact import processes
from tests.exact.jobs import AtCall
from tests.helpers import blobs, mlp, quiet_trainer, weights

pytestmark = pytest.mark.slow
# Sizes whose last batch is short, has one sample, or leaves a rank with none.
SIZES = (64, 65, 67, 81, 2)
EVALUATIONS = [(1, 4), (2, 1), (7, 1), (10, 3), (13, 4), (23, 32)]


def tokens(size):
    generator = torch.Generator().manual_seed(size)
    labels = torch.randint(3, (size, 5), generator=generator)
    labels[:, 1:][torch.rand(size, 4, generator=generator) < 0.5] = -100
    return TensorDataset(torch.randn(size, 5, 4, generator=generator), labels)


def trained_weights(batch_size, accumulate):
    results = []
    for size in SIZES:
        optimizer = partial(torch.optim.SGD, lr=0.3, momentum=0.9)
        module = ClassificationModule(mlp(), 3, optimizer=optimizer, accumulate=accumulate, seed=0)
        data = GuideDataModule(tokens(size), val_fraction=0, batch_size=batch_size)
        trainer = quiet_trainer(max_epochs=2, **processes.on_ranks())
        trainer.fit(module, data)
        results.append(torch.cat([weights(module), trainer.callback_metrics["train_loss"][None]]))
    return results


def plain_loop(size, batch_size):
    network, data = (
        mlp(),
        GuideDataModule(tokens(size), val_fraction=0, batch_size=batch_size, seed=0),
    )
    optimizer, loader = torch.optim.SGD(network.parameters(), 0.3, 0.9), data.train_dataloader()
    for _ in range(2):
        total = count = 0
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = functional.cross_entropy(network(inputs).movedim(-1, 1), labels)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            total, count = total + loss.item() * (labels >= 0).sum(), count + (labels >= 0).sum()
    return torch.cat([weights(network), (total / count)[None]])


@pytest.mark.parametrize(
    ("ranks", "batch_size", "accumulate"), [(1, 8, 4), (2, 16, 1), (2, 8, 2), (3, 4, 2)]
)
def test_any_split_of_a_batch_gives_a_plain_loops_weights(ranks, batch_size, accumulate, tmp_path):
    expected = [plain_loop(size, ranks * batch_size * accumulate) for size in SIZES]
    for found in processes.run(tmp_path, ranks, trained_weights, batch_size, accumulate):
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-6)


class Auroc(MulticlassAUROC):
    def update(self, logits, labels):
        # Left alone, it takes a batch of logits between 0 and 1 for probabilities.
        super().update(logits.softmax(1), labels)


class WithListMetric(ClassificationModule):
    def configure_metrics(self):
        return {**super().configure_metrics(), "auroc": Auroc(3)}


class Correlated(RegressionModule):
    def configure_metrics(self):
        return {"pearson": PearsonCorrCoef()}


def evaluations():
    results = []
    for size, batch_size in EVALUATIONS:
        samples, trainer = blobs(size), quiet_trainer(**processes.on_ranks())
        data = GuideDataModule(
            val=samples, test=[blobs(5), samples], predict=samples, batch_size=batch_size
        )
        module = WithListMetric(mlp(), 3)
        scores = trainer.validate(module, data)[0] | trainer.test(module, data)[1]
        scores |= trainer.validate(Correlated(mlp(outputs=1)), data)[0] if size > 2 else {}
        scores["val_loss"] = trainer.validate(module, data)[0]["val_loss"]
        results.append((scores, trainer.predict(module, data)))
    return results


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_evaluation_covers_each_sample_once(ranks, tmp_path):
    for rank, results in enumerate(processes.run(tmp_path, ranks, evaluations)):
        for (size, batch_size), (scores, predictions) in zip(EVALUATIONS, results, strict=True):
            inputs, labels = blobs(size).tensors
            logits = mlp()(inputs).detach()
            loss = functional.cross_entropy(logits, labels).item()
            accuracy = (logits.argmax(1) == labels).sum().item() / size
            expected = {"val_loss": loss, "test_loss/dataloader_idx_1": loss}
            expected |= {"val_accuracy": accuracy, "test_accuracy/dataloader_idx_1": accuracy}
            if size > 2:
                expected["val_auroc"] = roc_auc_score(labels, logits.softmax(1), multi_class="ovr")
                pairs = torch.stack([mlp(outputs=1)(inputs)[:, 0], labels])
                expected["val_pearson"] = pairs.corrcoef()[0, 1].item()
            assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)
            batches = list(logits.split(batch_size)) if rank == 0 else []
            torch.testing.assert_close(predictions, batches)


class LogsItsOwn(ClassificationModule):
    def __init__(self):
        super().__init__(mlp(), 3, guard=False)
        self.means = nn.ModuleDict({"train_mean": MeanMetric(), "val_mean": MeanMetric()})
        self.losses = CatMetric()

    def record(self, stage, values):
        options = {"on_step": False, "on_epoch": True, "sync_dist": True, "batch_size": len(values)}
        self.means[f"{stage}_mean"].update(values)
        self.log(f"{stage}_metric", self.means[f"{stage}_mean"], **options)
        self.log(f"{stage}_mean", values.mean(), **options)
        self.log(f"{stage}_sum", values.sum(), reduce_fx="sum", **options)

    def training_step(self, batch, batch_idx):
        self.record("train", batch[0][:, 0])
        self.losses.update(loss := functional.cross_entropy(self(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch, batch_idx):
        self.record("val", batch[0][:, 0])
        self.log("val_loss", 0.0, sync_dist=True)


def own_scores():
    results = []
    for size, batch_size in EVALUATIONS:
        trainer = quiet_trainer(max_epochs=2, **processes.on_ranks())
        trainer.fit(LogsItsOwn(), GuideDataModule(blobs(size), blobs(size), batch_size=batch_size))
        results.append({name: float(score) for name, score in trainer.callback_metrics.items()})
    return results


def test_a_users_own_steps_and_scores_count_each_sample_once(tmp_path):
    for results in processes.run(tmp_path, 3, own_scores):
        for (size, _), scores in zip(EVALUATIONS, results, strict=True):
            total = blobs(size).tensors[0][:, 0].sum().item()
            for stage in ("train", "val"):
                found = [scores[f"{stage}_{name}"] for name in ("metric", "mean", "sum")]
                assert found == pytest.approx([total / size, total / size, total], abs=1e-5)


def validate_inside_a_window():
    network = nn.Sequential(nn.BatchNorm1d(4), mlp())
    trainer = quiet_trainer(val_check_interval=3, limit_train_batches=5, **processes.on_ranks())
    kept = {}
    keep = AtCall("on_validation_end", 2, lambda _: kept.update(net=copy.deepcopy(network)))
    trainer.callbacks.append(keep)
    data = GuideDataModule(blobs(40), blobs(9), batch_size=4)
    trainer.fit(ClassificationModule(network, 3, accumulate=4), data)
    return kept["net"], trainer.callback_metrics["val_loss"]


def test_validation_inside_an_accumulation_window_scores_the_saved_buffers(tmp_path):
    network, loss = processes.run(tmp_path, 2, validate_inside_a_window)[0]
    inputs, labels = blobs(9).tensors
    torch.testing.assert_close(loss, functional.cross_entropy(network.eval()(inputs), labels))


def test_a_strategy_without_the_guarantees_trains_and_says_so(capsys):
    class OwnAccumulation(SingleDeviceStrategy):
        handles_gradient_accumulation = True

    module = ClassificationModule(mlp(), 3)
    quiet_trainer(strategy=OwnAccumulation()).fit(module, GuideDataModule(blobs()))
    assert "off: bit-exact resume" in capsys.readouterr().out
    assert not torch.equal(weights(module), weights(mlp()))

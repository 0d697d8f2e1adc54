"""How the task modules read batches, and what predict calls."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lit_guide import ClassificationModule, GuideDataModule, GuideModule, RegressionModule
from tests.helpers import blobs, mlp, quiet_trainer
from tests.module.jobs import classifier, fit

INPUTS, LABELS = blobs(12).tensors


def score(module, *batches):
    (scores,) = quiet_trainer().test(module, iter(batches), verbose=False)
    return pytest.approx(list(scores.values()), abs=1e-6)


def by_hand(logits, labels):
    right = (logits.argmax(-1) == labels).float().mean()
    return [functional.cross_entropy(logits, labels).item(), right.item()]


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = mlp()

    def forward(self, *, values, scale):
        return {"logits": self.network(values * scale), "hidden": None}


@pytest.mark.parametrize("key", ["labels", "y"])
def test_a_mapping_is_passed_as_keywords_without_its_target(key):
    module = classifier(ByKeyword(), target_key=key)
    batch = {"values": INPUTS, "scale": 2, key: LABELS}
    assert score(module, batch) == by_hand(mlp()(2 * INPUTS), LABELS)
    assert key in batch


def test_a_pretrained_hugging_face_model_trains_with_dropout_on(tmp_path):
    from transformers import BatchEncoding, BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = BertConfig(vocab_size=9, num_hidden_layers=1, num_labels=3, **sizes)
    BertForSequenceClassification(config).save_pretrained(tmp_path / "bert")
    network = BertForSequenceClassification.from_pretrained(tmp_path / "bert")
    assert not network.training
    modes = []
    network.dropout.register_forward_hook(lambda layer, *_: modes.append(layer.training))

    def collate(rows):
        tokens, labels = torch.utils.data.default_collate(rows)
        return BatchEncoding({"input_ids": tokens, "attention_mask": tokens > 0, "labels": labels})

    tokens = torch.randint(1, 9, (12, 5))
    samples = TensorDataset(tokens, LABELS)
    data = GuideDataModule(samples, samples, predict=samples, batch_size=6, collate_fn=collate)
    module, trainer = classifier(network, channels_last=True), quiet_trainer(num_sanity_val_steps=0)
    trainer.fit(module, data)
    assert modes == [True, True, False, False]
    logits = torch.cat(trainer.predict(module, data))
    torch.testing.assert_close(logits, network.eval()(tokens).logits.detach())


@pytest.mark.parametrize("layout", ["rows", "tokens", "pixels"])
@pytest.mark.parametrize(
    "loss", [None, lambda x, y: -x.log_softmax(1).gather(1, y[:, None]).mean()]
)
def test_label_minus_100_is_ignored_and_not_counted(layout, loss):
    logits, labels = mlp()(INPUTS).detach(), LABELS.clone()
    labels[1:8] = -100
    shaped = {
        "rows": (logits, labels),
        "tokens": (logits.view(6, 2, 3), labels.view(6, 2)),
        "pixels": (logits.view(3, 2, 2, 3).movedim(-1, 1), labels.view(3, 2, 2)),
    }[layout]
    batches = zip(*(tensor.chunk(3) for tensor in shaped), strict=True)
    module = classifier(nn.Identity(), loss=loss)
    assert score(module, *batches) == by_hand(logits[labels >= 0], labels[labels >= 0])


def test_a_sequence_as_long_as_there_are_classes_keeps_the_layout():
    batches = [
        (INPUTS[:6].view(3, 2, 4), LABELS[:6].view(3, 2)),
        (INPUTS[6:].view(2, 3, 4), LABELS[6:].view(2, 3)),
    ]
    assert score(classifier(), *batches) == by_hand(mlp()(INPUTS), LABELS)


def test_a_losss_own_ignore_index_is_ignored_too():
    module = classifier(loss=nn.CrossEntropyLoss(ignore_index=255))
    labels = torch.cat([LABELS[:9], torch.full((3,), 255)])
    assert score(module, (INPUTS, labels)) == by_hand(mlp()(INPUTS[:9]), LABELS[:9])


@pytest.mark.parametrize(
    "labels", [LABELS[:, None], LABELS.int(), LABELS.float(), functional.one_hot(LABELS).float()]
)
def test_labels_may_come_in_other_forms(labels):
    assert score(classifier(), (INPUTS, labels)) == by_hand(mlp()(INPUTS), LABELS)


def test_accuracy_is_the_share_of_samples_not_a_mean_over_classes():
    logits, labels = torch.eye(3)[[0] * 10], torch.tensor([0] * 9 + [1])
    assert score(classifier(nn.Identity()), (logits, labels)).expected[1] == pytest.approx(0.9)


@pytest.mark.parametrize("size", [1, 2, 12])
def test_one_logit_works_with_a_binary_loss(size):
    network, labels = mlp(outputs=1), (LABELS[:size] > 0).long()
    module = ClassificationModule(network, 2, loss=nn.BCEWithLogitsLoss())
    logits = network(INPUTS[:size])
    for shaped in (network, nn.Sequential(network, nn.Flatten(0))):
        module.model = shaped
        expected = by_hand(torch.cat([torch.zeros_like(logits), logits], 1), labels)
        assert score(module, (INPUTS[:size], labels)) == expected


@pytest.mark.parametrize("flat_output", [False, True])
@pytest.mark.parametrize("target", [LABELS, LABELS.double()[:, None]])
def test_regression_matches_a_column_to_a_row_and_never_broadcasts(flat_output, target):
    network = nn.Sequential(mlp(outputs=1), nn.Flatten(0) if flat_output else nn.Identity())
    errors = network(INPUTS).detach().flatten() - LABELS
    batches = zip(INPUTS.split(11), target.split(11), strict=True)
    expected = [errors.square().mean().item(), errors.abs().mean().item()]
    assert score(RegressionModule(network), *batches) == expected


def test_regression_takes_a_given_loss_and_logs_mae():
    module = RegressionModule(mlp(outputs=1), loss=nn.L1Loss())
    logged = fit(module, val=DataLoader(blobs(), 7)).callback_metrics
    assert logged["val_loss"] == pytest.approx(logged["val_mae"].item())


class Doubling(GuideModule):
    def forward(self, inputs):
        return 2 * inputs

    def step(self, batch):
        raise AssertionError("predict must not call step")


@pytest.mark.parametrize("batch", [INPUTS, [INPUTS], (INPUTS, LABELS), {"inputs": INPUTS, "id": 1}])
def test_predict_calls_forward_on_the_inputs(batch):
    (predicted,) = quiet_trainer().predict(Doubling(), iter([batch]))
    assert torch.equal(predicted, 2 * INPUTS)


@pytest.mark.parametrize("batch", [INPUTS, [INPUTS], (INPUTS, LABELS)])
def test_a_task_predicts_in_eval_mode_with_or_without_a_target(batch):
    (predicted,) = quiet_trainer().predict(classifier(mlp(dropout=0.5)), iter([batch]))
    assert torch.equal(predicted, mlp()(INPUTS))


def test_a_batch_of_texts_goes_to_forward_whole():
    assert quiet_trainer().predict(Doubling(), GuideDataModule(predict=["a", "b"])) == [
        ["a", "b"] * 2
    ]

"""Summary's table."""

import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lit_guide import ClassificationModule
from lit_guide.callbacks import Summary
from lit_guide.callbacks._support.layer_table import LayerTable
from tests.callbacks.jobs import Plain, fit, loader
from tests.helpers import blobs, mlp, quiet_trainer

# 4 x 8 + 8 and 8 x 3 + 3 parameters.
FIRST, LAST, TOTAL = (
    r"Linear \(0\) +\[4, 8\] +40",
    r"Linear \(3\) +\[4, 3\] +27",
    "Total params: 67",
)


def assert_shows(text, *patterns):
    assert [pattern for pattern in patterns if len(re.findall(pattern, text)) != 1] == [], text


@pytest.mark.parametrize(
    "options", [{}, {"num_sanity_val_steps": 0}, {"validate": False}, {"fast_dev_run": True}]
)
def test_it_shows_the_shapes_of_a_real_batch_once(options, capsys):
    trainer = fit(Plain(), Summary(), max_epochs=2, **options)
    trainer.test(trainer.lightning_module, loader(), verbose=False)
    assert_shows(capsys.readouterr().out, FIRST, LAST, TOTAL)


def test_it_runs_no_pass_of_its_own():
    module, calls = Plain(), []
    module.net.register_forward_hook(lambda *args: calls.append(args))
    fit(module, Summary())
    assert len(calls) == sum({"sanity": 2, "training": 4, "validation": 2}.values())


def test_frozen_and_unused_layers_are_counted(capsys):
    module = Plain()
    module.net[0].requires_grad_(False)
    module.unused = nn.Linear(9, 1)
    fit(module, Summary())
    assert_shows(capsys.readouterr().out, "Total params: 77", "Non-trainable params: 40")


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_lazy_layers_show_the_size_that_they_took(sanity_steps, capsys):
    net = nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Identity(), nn.LazyLinear(3))
    fit(Plain(net), Summary(), num_sanity_val_steps=sanity_steps)
    assert_shows(capsys.readouterr().out, FIRST, LAST, TOTAL)


def test_activation_checkpointing_does_not_repeat_layers(capsys):
    class Job(Plain):
        def forward(self, inputs):
            return checkpoint(self.net, inputs, use_reentrant=False)

    fit(Job(), Summary(), validate=False)
    assert_shows(capsys.readouterr().out, FIRST, LAST, TOTAL, r"Linear \(0\)")


@pytest.mark.filterwarnings("ignore:Trying to infer the `batch_size`")
def test_a_nested_batch_needs_no_help(capsys):
    class Job(Plain):
        def loss(self, batch):
            return self(batch["views"][0]["pixels"]).mean()

    samples = [{"views": [{"pixels": inputs}], "name": "a"} for inputs, _ in blobs(8)]
    quiet_trainer(callbacks=[Summary()]).fit(Job(), DataLoader(samples, batch_size=4))
    assert_shows(capsys.readouterr().out, FIRST, LAST, TOTAL)


def test_a_hugging_face_model_with_an_encoding(capsys):
    from transformers import BatchEncoding, BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    net = BertForSequenceClassification(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes))
    batch = {"input_ids": torch.arange(6).view(2, 3), "labels": torch.tensor([0, 1])}
    batches = DataLoader([0], collate_fn=lambda _: BatchEncoding(batch))
    quiet_trainer(callbacks=[Summary()]).fit(ClassificationModule(net, 2), batches, batches)
    assert_shows(
        capsys.readouterr().out,
        r"\(word_embeddings\) +\[2, 3, 8\] +72",
        r"\(classifier\) +\[2, 2\] +18",
        f"Total params: {sum(weight.numel() for weight in net.parameters()):,}",
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: Plain(torch.compile(mlp(), backend="aot_eager")),
        lambda: ClassificationModule(mlp(), 3, compile="aot_eager"),
    ],
)
@pytest.mark.usefixtures("fresh_compiler")
class TestCompiled:
    def test_the_sanity_check_shows_its_shapes(self, build, capsys):
        fit(build(), Summary())
        assert_shows(capsys.readouterr().out, FIRST, LAST, TOTAL)

    @pytest.mark.filterwarnings("ignore:Found .* in eval mode")
    def test_without_one_its_layers_are_listed_and_keep_their_modes(self, build, capsys):
        module = build()
        dropout = next(layer for layer in module.modules() if isinstance(layer, nn.Dropout))
        dropout.eval()
        fit(module, Summary(), validate=False)
        assert_shows(capsys.readouterr().out, r"Linear \(0\).* 40", TOTAL)
        assert not dropout.training


@pytest.mark.parametrize("method", ["__init__", "render"])
def test_a_model_that_cannot_be_described_still_trains(method, monkeypatch, capsys):
    monkeypatch.setattr(LayerTable, method, lambda *args: 1 / 0)
    assert fit(Plain(), Summary()).global_step == 4
    assert_shows(capsys.readouterr().out, "There is no model summary")


def test_a_tied_weight_counts_once(capsys):
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    net[1].weight = net[0].weight
    fit(Plain(net), Summary())
    assert_shows(capsys.readouterr().out, "Total params: 39", "Trainable params: 39")

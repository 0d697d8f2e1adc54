"""Fine-tunes a pretrained Hugging Face model to tell the topic of a quotation.

    python examples/fine_tune.py [--data FOLDER] [--topics FILE ...] [--model NAME]

The texts are the BSD fortune files, as collected in fortune-mod. Each file is one topic.
"""

import argparse
import random
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import Trainer, seed_everything
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lit_guide import ClassificationModule, GuideDataModule

TOPICS = ["education", "food", "law", "science", "sports"]


def read_samples(paths):
    """Returns (text, label) pairs from one file per label, with a line of % between texts."""
    labels = {}  # By text, so that a repeated one can't be in both training and test.
    for label, path in enumerate(paths):
        for entry in f"\n{path.read_text(encoding='utf-8')}\n".split("\n%\n"):
            if text := " ".join(entry.split()):
                labels.setdefault(text, label)
    return list(labels.items())


def collate(samples, tokenizer):
    """Tokenizes a batch at a time, which pads no further than its longest text."""
    texts, labels = zip(*samples, strict=True)
    batch = tokenizer(
        list(texts), padding=True, truncation=True, max_length=48, return_tensors="pt"
    )
    batch["labels"] = torch.tensor(labels)
    return batch


def main(args=None):
    parser = argparse.ArgumentParser(description="Fine-tune a text classifier, and test it.")
    parser.add_argument("--data", type=Path, default="/usr/share/games/fortunes", metavar="FOLDER")
    parser.add_argument("--topics", nargs="+", default=TOPICS, metavar="FILE")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args(args)
    paths = [options.data / topic for topic in options.topics]
    if missing := [path.name for path in paths if not path.is_file()]:
        parser.error(
            f"{options.data} has no file named {', '.join(missing)}. Run `apt install fortunes`, "
            "or name your own files with --data and --topics."
        )

    samples = read_samples(paths)
    random.Random(0).shuffle(samples)
    test, train = samples[: len(samples) // 5], samples[len(samples) // 5 :]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    data = GuideDataModule(
        train, test=test, batch_size=16, collate_fn=partial(collate, tokenizer=tokenizer)
    )

    seed_everything(0)  # Before the model is loaded, because its new head starts out random.
    model = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=len(paths))
    module = ClassificationModule(
        model, len(paths), lr=1e-4, warmup_steps=30, monitor="val_accuracy"
    )

    trainer = Trainer(max_epochs=options.epochs, devices=1, default_root_dir="runs/fine_tune")
    trainer.fit(module, data)
    (scores,) = trainer.test(module, data, ckpt_path="best", verbose=False)

    commonest, _ = Counter(label for _, label in train).most_common(1)[0]
    baseline = sum(label == commonest for _, label in test) / len(test)
    print(f"test_accuracy {scores['test_accuracy']:.4f} on {len(test)} texts")
    print(f"baseline {baseline:.4f}, by always answering {options.topics[commonest]}")


if __name__ == "__main__":
    main()

"""Short runs of other projects' models, set up as their documentation shows."""

from functools import partial

import lightning.pytorch as pl
import torch
from lightning.pytorch.demos import boring_classes, lstm, transformer
from torch.utils.data import DataLoader, TensorDataset

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def fit(module, guards, *loaders, **options):
    pl.Trainer(max_epochs=3, callbacks=list(guards), **QUIET, **options).fit(module, *loaders)
    return module


def forecasting(class_name, guards, **arguments):
    import pytorch_forecasting as forecasting
    from pytorch_forecasting.data.examples import generate_ar_data

    frame = generate_ar_data(seasonality=10.0, timesteps=80, n_series=16, seed=0)
    frame["series"] = frame["series"].astype(str)
    training = forecasting.TimeSeriesDataSet(
        frame[frame.time_idx < 70],
        time_idx="time_idx",
        target="value",
        group_ids=["series"],
        time_varying_unknown_reals=["value"],
        max_encoder_length=24,
        max_prediction_length=6,
    )
    validation = forecasting.TimeSeriesDataSet.from_dataset(training, frame, min_prediction_idx=70)
    model = getattr(forecasting, class_name).from_dataset(training, **arguments)
    loaders = training.to_dataloader(True, 32), validation.to_dataloader(False, 32)
    return fit(model, guards, *loaders, limit_train_batches=10, gradient_clip_val=0.1)


def neuralforecast(class_name, guards, **arguments):
    from neuralforecast import NeuralForecast, models
    from neuralforecast.utils import generate_series

    # NeuralForecast trains a deep copy of the model, so the guard has to come through that.
    for guard in guards:
        guard.__deepcopy__ = lambda memo, guard=guard: guard
    model = getattr(models, class_name)(
        h=6,
        input_size=24,
        max_steps=30,
        val_check_steps=10,
        batch_size=4,
        windows_batch_size=32,
        callbacks=list(guards),
        **QUIET,
        **arguments,
    )
    forecaster = NeuralForecast([model], freq="D")
    forecaster.fit(generate_series(16, min_length=90, max_length=90), val_size=12)
    forecaster.predict()
    return forecaster.models[0]


def language_demo(module_class, guards):
    """Lightning's text demos, on random tokens in place of the corpus that they download."""

    def prepare(self):
        pass

    module = type(module_class.__name__, (module_class,), {"prepare_data": prepare})(200)
    tokens = torch.randint(200, (160, 36))
    samples = TensorDataset(tokens[:, :-1], tokens[:, 1:])
    is_lstm = module_class is lstm.LightningLSTM
    return fit(module, guards, DataLoader(samples, 20 if is_lstm else 16, shuffle=not is_lstm))


def boring(module_class, guards):
    return fit(module_class(), guards, limit_train_batches=16, limit_val_batches=8)


class FineTune(pl.LightningModule):
    """A pretrained Hugging Face classifier, with a linear warm-up."""

    def __init__(self, name):
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        from transformers import get_linear_schedule_with_warmup

        optimizer = torch.optim.AdamW(self.parameters(), lr=2e-5)
        steps = self.trainer.estimated_stepping_batches
        scheduler = get_linear_schedule_with_warmup(optimizer, 3, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def hugging_face(guards, calls_train):
    from transformers import AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def collate(numbers):
        texts = [f"Is {number} an even number?" for number in numbers]
        encoding = tokenizer(texts, padding=True, return_tensors="pt")
        encoding["labels"] = torch.tensor(numbers) % 2
        return encoding

    module = FineTune(name).train() if calls_train else FineTune(name)
    train = DataLoader(range(32), 4, shuffle=True, collate_fn=collate)
    return fit(
        module,
        guards,
        train,
        DataLoader(range(32, 48), 4, collate_fn=collate),
        enable_checkpointing=False,
    )


JOBS = {
    "forecasting-tft": partial(forecasting, "TemporalFusionTransformer", hidden_size=8),
    "forecasting-nbeats": partial(forecasting, "NBeats", widths=[16, 32]),
    "forecasting-nhits": partial(forecasting, "NHiTS", hidden_size=32),
    "forecasting-deepar": partial(forecasting, "DeepAR", hidden_size=8),
    "neuralforecast-nhits": partial(neuralforecast, "NHITS", mlp_units=3 * [[32, 32]]),
    "neuralforecast-lstm": partial(neuralforecast, "LSTM", encoder_hidden_size=16),
    "neuralforecast-patchtst": partial(neuralforecast, "PatchTST", hidden_size=16, n_heads=2),
    "neuralforecast-tft": partial(neuralforecast, "TFT", hidden_size=16),
    "lightning-boring": partial(boring, boring_classes.BoringModel),
    "lightning-manual": partial(boring, boring_classes.ManualOptimBoringModel),
    "lightning-transformer": partial(language_demo, transformer.LightningTransformer),
    "lightning-lstm": partial(language_demo, lstm.LightningLSTM),
    "hugging-face": partial(hugging_face, calls_train=True),
    "hugging-face-as-loaded": partial(hugging_face, calls_train=False),
}

TRUE_WARNINGS = {
    **{
        (name, "unloadable-checkpoint"): "its hyperparameters hold a normalizer object"
        for name in JOBS
        if name.startswith("forecasting-")
    },
    ("neuralforecast-tft", "no-gradient"): "without exogenous inputs, those parts are idle",
    ("lightning-manual", "scheduler-mismatch"): "it returns a StepLR and never steps it",
    ("hugging-face-as-loaded", "eval-mode-in-train"): "from_pretrained returns it in eval mode",
}

import pytest
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lit_guide.callbacks import Checkpoint
from lit_guide.callbacks.checks.results.direction import direction_in_name
from tests.checks.jobs import Job, assert_named, assert_sound

RULE = "monitor-direction"


class Scored(Job):
    def __init__(self, *callbacks):
        super().__init__()
        self.callbacks = callbacks
        self.logged = tm.Accuracy("multiclass", num_classes=3)
        self.computed = tm.MeanSquaredError()

    def validation_step(self, batch, batch_idx):
        logits, loss = self(batch[0]), self.loss(batch)
        self.logged.update(logits, batch[1])
        self.computed.update(logits[:, 0], batch[0][:, 0])
        hits = (logits.argmax(1) == batch[1]).float().mean()
        self.log_dict({"val_loss": loss, "val/acc": hits, "object": self.logged})
        self.log_dict({"val_error": -loss, "neg_loss": 9 - loss, "mystery": loss * 2})

    def on_validation_epoch_end(self):
        self.log("result", self.computed.compute())
        self.computed.reset()

    def on_train_epoch_end(self):
        if self.current_epoch == 2:
            self.log("late_f1", 0.7)

    def trainer_options(self):
        return {"callbacks": self.callbacks}


CASES = [
    (ModelCheckpoint, "val/acc", "max"),
    (EarlyStopping, "val_loss", "min"),
    (ModelCheckpoint, "object", "max"),
    (EarlyStopping, "result", "min"),
    (lambda **options: EarlyStopping(strict=False, **options), "late_f1", "max"),
    (Checkpoint, "object", "max"),
]


@pytest.mark.filterwarnings("ignore:Early stopping conditioned")
@pytest.mark.parametrize(("kind", "monitor", "mode"), CASES)
def test_only_the_wrong_mode_is_named(kind, monitor, mode):
    wrong = "min" if mode == "max" else "max"
    finding = assert_named(RULE, lambda: Scored(kind(monitor=monitor, mode=wrong)), where=monitor)
    assert repr(mode) in finding.fix
    assert_sound(lambda: Scored(kind(monitor=monitor, mode=mode)))


def test_unknown_directions_and_negated_scores_are_sound():
    names = ("mystery", "val_error", "neg_loss")
    assert_sound(lambda: Scored(*(EarlyStopping(name, mode="max") for name in names)))


def test_a_mode_that_is_left_to_checkpoint_is_sound():
    assert_sound(lambda: Scored(Checkpoint(monitor="object")))


def test_keeping_the_worst_beside_the_best_is_sound():
    modes = ("min", "max")
    assert_sound(lambda: Scored(*(ModelCheckpoint(monitor="val_loss", mode=m) for m in modes)))


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        ("max", "val_acc1 valAccuracy val/mIoU val_mAP_50 MulticlassF1Score R2Score top5_acc"),
        ("min", "dice_loss loss/dice val_RMSE MeanSquaredError val_ppl val_ce"),
        ("max", "val_acc_ce val_ce_acc val/dice/CE"),
        (None, "val_acc_cross_entropy val_dice_cross_entropy val_cross_entropy_dice"),
        ("min", "val_cross_entropy valCrossEntropy val/cross-entropy dice_cross_entropy_loss"),
        (None, "score val_neg_mse acc_gap loss_scale disc_acc one_minus_dice accumulated"),
        ("max", "val_acc_at_min_loss recall_at_precision_90 map_at_iou50"),
        ("min", "loss_at_best_f1"),
        (None, "fpr_at_95_recall val_recall_at_k_loss val_precision_at_1_error"),
        ("min", "val_at_loss val_rmse_at_24h val_recall_at_10/loss"),
        ("max", "val_at_224/acc imagenet_at_224/acc recall_at_10/val valRecallAt10"),
    ],
)
def test_what_names_say(direction, names):
    assert {name: direction_in_name(name) for name in names.split()} == dict.fromkeys(
        names.split(), direction
    )

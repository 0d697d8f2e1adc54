"""Whether a score's name says that higher or lower is better."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOWER = _words(
    "loss losses error errors err mse rmse mae mape smape mase msle rmsle nll perplexity ppl wer "
    "cer eer fid lpips ece brier crps bce crossentropy xent logloss"
)
_HIGHER = _words(
    "acc accuracy f1 fscore fbeta auc auroc auprc aupr rocauc ap map iou miou jaccard dice "
    "precision recall sensitivity specificity mcc kappa r2 psnr ssim bleu rouge rougel meteor "
    "ndcg mrr reward"
)
# These turn a score round, make another quantity of it, or give it to an opponent.
_UNCLEAR = _words(
    "neg negative negated minus inv inverse one 1m gap drop diff delta change gain improvement "
    "reduction decrease ratio std var variance scale weight threshold adv adversary adversarial "
    "attack attacker disc discriminator critic d domain forget nuisance"
)
_SPLITS = _words("train training val valid validation dev eval test")
_EXTREMES = _words("best min max lowest highest")


def direction_in_name(monitor: str) -> str | None:
    """Returns "min" or "max", or None if the name leaves room for doubt."""
    spaced = re.sub(r"(?:(?<=[a-z]{2})|(?<=[0-9]))(?=[A-Z])", " ", monitor).lower()
    sections = [_words_in(section) for section in spaced.split("/")]
    if not all(map(_UNCLEAR.isdisjoint, sections)):
        return None
    subject: list[str] = []
    condition: list[str] = []
    for words in sections:
        # What follows a score's "at" is the condition, as in the accuracy at the best loss.
        at = words.index("at") if "at" in words else len(words)
        at = len(words) if _SPLITS.issuperset(subject + words[:at]) else at
        subject += words[:at]
        condition += words[at + 1 :]
    direction = _direction(subject)
    # But it may also go on to name the score, as in a recall-at-k loss.
    is_clear = _direction(condition) in (None, direction) or not _EXTREMES.isdisjoint(condition)
    return direction if is_clear else None


def _words_in(text: str) -> list[str]:
    return [
        word if word in _HIGHER | _UNCLEAR else word.rstrip("0123456789")
        for word in re.findall(r"[a-z0-9]+", text)
    ]


def _direction(words: list[str]) -> str | None:
    telling = [word for word in words if word in _LOWER or word in _HIGHER]
    if "cross entropy" in " ".join(words):
        # Beside a score's name it may be a sum of losses, or say which model was scored.
        return "min" if _HIGHER.isdisjoint(telling) or telling[-1] in _LOWER else None
    if not telling:
        # Beside a score's name, "ce" may be a cross-encoder, or the head that was scored.
        return "min" if [word for word in words if word not in _SPLITS] == ["ce"] else None
    # A dice loss is a loss, while an error's recall is anyone's guess.
    if telling[-1] in _LOWER or words[0] == "loss":
        return "min"
    return "max" if _LOWER.isdisjoint(telling) else None

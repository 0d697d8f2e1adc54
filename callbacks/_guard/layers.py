"""Which layers behave differently in train mode."""

import inspect

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.dropout import _DropoutNd

# In eval mode these take a fast path with other rounding, unless a function mode is active.
HAVE_A_FAST_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def has_running_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, _NormBase) and layer.track_running_stats


def statistics_were_restarted(layer: nn.Module) -> bool:
    """InstanceNorm never counts its batches, so only BatchNorm can show this."""
    return isinstance(layer, _BatchNorm) and (
        layer.momentum is None or not layer.num_batches_tracked
    )


def is_random_in_train_mode(layer: nn.Module) -> bool:
    """Covers torch's own layers. For others, see `may_be_random_in_train_mode`."""
    if isinstance(layer, _DropoutNd):
        return layer.p > 0
    if isinstance(layer, nn.RNNBase):
        return layer.dropout > 0 and layer.num_layers > 1
    if isinstance(layer, nn.MultiheadAttention):
        return layer.dropout > 0
    return isinstance(layer, nn.RReLU) and layer.lower != layer.upper


def may_be_random_in_train_mode(layer: nn.Module) -> bool:
    """Whether a layer from outside torch reads its mode. Only a run shows what it does with it."""
    forward = inspect.unwrap(layer.forward)
    code = getattr(forward, "__code__", None)
    outside_torch = not str(getattr(forward, "__module__", "")).startswith("torch.")
    return code is not None and outside_torch and "training" in code.co_names

"""The rule device-mismatch."""

import re

from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks.checks.memory.misplaced import failing_line, find_misplaced, model_device

_DEVICE_ERROR = re.compile(
    r"(on|at) the same (device|GPU)"
    r"|is not on the expected device"
    r"|different devices"
    r"|to have device"
    r"|is on \w+, but expected"
    r"|Placeholder storage has not been allocated on MPS"
    r"|Passed CPU tensor to MPS op"
    r"|type \(torch\.\w+\) and \w+ type \(torch\.cuda\."
    r"|type \(torch\.cuda\.\w+\) and \w+ type \(torch\.\w+\)"
)
# Convolutions use the same words for a wrong dtype. Other errors only may come from a device.
_POSSIBLE_DEVICE_ERROR = re.compile(r"Input type .* and \w+ type .* should be the same|meta tensor")
_FIXES = {
    "attribute": "keep it with self.register_buffer(...), or as an nn.Parameter if it is learned, "
    "so that it moves with the model.",
    "layer": "register its layer, as an attribute of the model or in an nn.ModuleList or "
    "nn.ModuleDict, so that it moves with the model.",
    "helper's layer": "call .to(pl_module.device) on its layer or metric in on_fit_start, since "
    "Lightning moves only the model.",
    "registered": "create it in __init__ and leave the moving to Lightning, or call "
    ".to(self.device) on a layer, metric or buffer that is set later.",
    "batch": "give the batch's class a to(device) method, or move it in transfer_batch_to_device. "
    "Lightning moves only tensors, and those in lists, dicts and dataclasses.",
    "other": "create it with device=x.device, or move it with .to(x.device), where x is a tensor "
    "that it meets.",
}


class DeviceMismatch(Check):
    """Torch refused tensors on different devices. Its error gains the tensor's name and the fix.

    Why it matters:
        Torch names the two devices but not the tensor, and the line that fails is often far from
        the one that made it. The exception keeps its type and its traceback.

    Failing:
        class Model(Base):
            def __init__(self):
                super().__init__()
                # "meta" stands in for any device other than the model's.
                self.scale = torch.ones(4, device="meta")

            def forward(self, x):
                return self.net(x * self.scale)

        fit(Model())

    Fixed:
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.register_buffer("scale", torch.ones(4))

            def forward(self, x):
                return self.net(x * self.scale)

        fit(Model())

    Stays quiet on:
        Every other exception, errors about dtypes, and tensors on another device that never meet
        the model's.

    Known false alarms and misses:
        A tensor that is made inside the failing expression has no name, so only its line is given.
        In a model that is spread over several devices, the wrong one of the two may be named.
        Under `ddp_spawn`, `ddp_fork` and `ddp_notebook` it adds nothing, since Lightning shows the
        ranks' callbacks no error. Run the job on one device to get the name.
    """

    rule = "device-mismatch"
    severity = "error"
    commands = ("fit", "validate", "test", "predict")

    @override
    def on_exception(self, exception: BaseException) -> None:
        text = exception.args[0] if exception.args else None
        if not isinstance(exception, RuntimeError) or not isinstance(text, str):
            return
        is_certain = _DEVICE_ERROR.search(text)
        is_explained = hasattr(exception, "finding") or f"[{self.rule}]" in text
        if is_explained or not (is_certain or _POSSIBLE_DEVICE_ERROR.search(text)):
            return
        device, line = model_device(self.run), failing_line(exception)
        if culprit := find_misplaced(self.run, exception, device):
            where, fix = culprit.name, _FIXES[culprit.kind]
            seen = f"{where} is on {culprit.tensor.device}, but the model is on {device}"
        elif is_certain:
            where, fix = line, _FIXES["other"]
            seen = f"A tensor made on the failing line is not on the model's device, {device}"
        else:
            return
        if self.is_ignored(where):
            return
        message = f"{seen}, at step {self.run.step}.\nThey met at {line}."
        self.report(where, message, fix)
        finding, _ = self.run.unannounced[-1]
        exception.args = (f"{text}\n{finding}", *exception.args[1:])

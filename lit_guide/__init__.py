"""Lightning bases that put PyTorch's best practices into code."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_guide.cli import GuideCLI
    from lit_guide.data import GuideDataModule
    from lit_guide.module import GuideModule
    from lit_guide.step_output import StepOutput
    from lit_guide.tasks import ClassificationModule, RegressionModule
    from lit_guide.tuning import tune
    from lit_guide.weights import load_weights

__all__ = [
    "ClassificationModule",
    "GuideCLI",
    "GuideDataModule",
    "GuideModule",
    "RegressionModule",
    "StepOutput",
    "load_weights",
    "tune",
]

# Names load on first use, so that `lit-guide --help` doesn't wait for torch.
_HOMES = {
    "ClassificationModule": "tasks",
    "GuideCLI": "cli",
    "GuideDataModule": "data",
    "GuideModule": "module",
    "RegressionModule": "tasks",
    "StepOutput": "step_output",
    "load_weights": "weights",
    "tune": "tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

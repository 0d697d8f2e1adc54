"""torch's process-wide switches, set for one run and put back afterwards."""

import os
from contextlib import ExitStack
from typing import Any

import torch
import torch.utils.deterministic

from lit_guide._practices.options import Options
from lit_guide._practices.table import Row


def set_flags(options: Options, named: frozenset[str], cleanup: ExitStack) -> list[Row]:
    rows = [_set_determinism(options, named, cleanup)]
    if options.matmul_precision is not None:
        cleanup.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision(options.matmul_precision)
        rows.append(Row("matmul_precision", options.matmul_precision, "module"))
    return rows


def set_variable(name: str, value: str, cleanup: ExitStack) -> None:
    if name in os.environ:
        cleanup.callback(os.environ.__setitem__, name, os.environ[name])
    else:
        cleanup.callback(os.environ.pop, name, None)
    os.environ[name] = value


def _set_determinism(options: Options, named: frozenset[str], cleanup: ExitStack) -> Row:
    cudnn = torch.backends.cudnn
    # A Trainer sets these flags when it is built, so one that is on now is the user's choice.
    if torch.are_deterministic_algorithms_enabled():
        value, source = "on", "Trainer"
    elif "deterministic" in named:
        value, source = "off", "Trainer"
    elif options.deterministic:
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        cleanup.callback(torch.use_deterministic_algorithms, False, warn_only=warn_only)
        torch.use_deterministic_algorithms(True, warn_only=True)
        _set(cudnn, "deterministic", True, cleanup)
        # Filling every new tensor costs time, and matters only to code that reads it unset.
        _set(torch.utils.deterministic, "fill_uninitialized_memory", False, cleanup)
        if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
            set_variable("CUBLAS_WORKSPACE_CONFIG", ":4096:8", cleanup)
        value, source = "on", "default; the module's deterministic=False turns it off"
    else:
        if "benchmark" not in named:
            _set(cudnn, "benchmark", True, cleanup)
        return Row("deterministic", "off", "module; cudnn.benchmark is " + _on_off(cudnn.benchmark))
    if cudnn.benchmark and value == "on":
        return Row("deterministic", "partly", "the Trainer's benchmark=True lets cuDNN vary")
    return Row("deterministic", value, source)


def _set(owner: Any, name: str, value: bool, cleanup: ExitStack) -> None:
    cleanup.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _on_off(flag: bool) -> str:
    return "on" if flag else "off"

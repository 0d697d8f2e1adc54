"""What a GuideModule keeps beside its weights, under one attribute that no subclass uses."""

import dataclasses
from typing import TYPE_CHECKING, Any

import torch

from lit_guide._practices import batches, rebuilding
from lit_guide._practices.accumulation import Accumulation
from lit_guide._practices.clipping import Clipping
from lit_guide._practices.execution import Execution
from lit_guide._practices.options import Options
from lit_guide._practices.run_seed import RunSeed
from lit_guide._practices.scheduling import Schedule
from lit_guide._practices.scores import Scores
from lit_guide.callbacks._support.checkpoint_file import stamp
from lit_guide.step_output import StepOutput

if TYPE_CHECKING:
    from lit_guide.module import GuideModule


class ModuleState:
    """The module's options, and the part that carries out each."""

    def __init__(self, options: Options, arguments: dict[str, Any]) -> None:
        self.options = options
        self.arguments = arguments
        self.seed = RunSeed(options.seed)
        self.execution = Execution(options)
        self.scores = Scores()
        self.accumulation = Accumulation()
        self.clipping = Clipping()
        self.schedule = Schedule(options)
        # What precision="auto" means on every device, where it doesn't depend on the device.
        self.automatic_precision: str | None = None
        self.built_optimizer = False
        self.has_run_backward = False
        self.is_filler = False
        self.accumulate_at_start = 1
        # The Trainer arguments that a config named. They win even where they equal the default.
        self.named_trainer_arguments: frozenset[str] = frozenset()

    def run_step(
        self, module: "GuideModule", batch: Any, stage: str, loader: int = 0
    ) -> StepOutput:
        """Calls the user's `step`, checks what it returned and adds that to the epoch's scores."""
        returned = self.execution.run(type(module).step, module, batch)
        return self._record(returned, module, batch, stage, loader)

    # Under `torch.compile(module)`, each stage and each new total would be compiled anew.
    @torch.compiler.disable
    def _record(
        self, returned: Any, module: "GuideModule", batch: Any, stage: str, loader: int
    ) -> StepOutput:
        output = batches.complete_output(returned, batch, module, stage)
        if self.is_filler:
            output = dataclasses.replace(output, count=0)
        # LBFGS runs a batch again for each trial step, whose losses aren't the epoch's.
        if stage != "train" or not self.has_run_backward:
            self.scores.add(module, stage, loader, output)
        return output

    def save(self, checkpoint: dict[str, Any]) -> None:
        stamp(checkpoint, seed=self.seed.value)
        rebuilding.store_arguments(self.arguments, checkpoint)

import subprocess
import sys

import pytest

from tests.helpers import process_environment

SCRIPT = """
import sys, time
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import distributed
from lit_guide.cli import GuideCLI

for _ in range(2):
    GuideCLI(BoringModel, run=False, args=[])
if {has_group}:
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
time.sleep = lambda seconds: print("yields", sys.is_finalizing())
"""


@pytest.mark.slow
@pytest.mark.parametrize("has_group", [True, False])
def test_gloos_threads_get_one_turn_before_python_shuts_down(has_group):
    command = [sys.executable, "-c", SCRIPT.format(has_group=has_group)]
    done = subprocess.run(command, env=process_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("yields False") == has_group

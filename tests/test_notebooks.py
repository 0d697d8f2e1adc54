"""The notebooks run, and the package behaves in a real kernel."""

import re
import tempfile

import nbformat
import pytest

from notebooks.refresh import NOTEBOOKS, client_for, execute, kernel_options

NOISE = re.compile(r"(?<![\w.])/\w[\w.-]*/|site-packages|Tip:|Warning|Not fully checked")
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def text_of(outputs):
    """As it is seen, where Jupyter draws the codes for bold and drops those for the cursor."""
    texts = (one.get("text") or one.get("data", {}).get("text/plain", "") for one in outputs)
    return re.sub(r"\x1b\[[\d;]*[a-zA-Z]", "", "".join(texts))


def assert_presentable(notebook):
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert not NOISE.findall(text_of(outputs))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert all(output.output_type != "error" for output in outputs)


@each_notebook
def test_a_notebook_is_stored_with_the_outputs_of_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert_presentable(notebook)
    assert path.stat().st_size < 300_000


@each_notebook
def test_a_notebooks_links_lead_somewhere(path):
    prose = [c.source for c in nbformat.read(path, 4).cells if c.cell_type == "markdown"]
    links = re.findall(r"\]\(([^)#]+)", "\n".join(prose))
    assert links
    assert [link for link in links if not (path.parent / link).exists()] == []


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_and_its_claims_hold(path):
    assert_presentable(execute(path))


PRELUDE = """
import logging, os, signal, sys, time, warnings
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from torch import nn
from torch.nn.functional import cross_entropy
from lit_guide import GuideDataModule, GuideModule, tune
from lit_guide.callbacks import EvalModeAssertion, Guard, MemoryReport

torch.set_num_threads(1)
samples = torch.utils.data.TensorDataset(torch.randn(100, 4), torch.arange(100) % 3)

class Sound(GuideModule):
    def __init__(self):
        super().__init__(seed=0, matmul_precision="medium")
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))

    def step(self, batch):
        return cross_entropy(self.net(batch[0]), batch[1])

def fit(module, *callbacks):
    # The long name takes an epoch's line past the width of Rich's console.
    module.on_train_epoch_end = lambda: module.log("long_" * 20, 1.0)
    callbacks = [*callbacks, MemoryReport(), EvalModeAssertion()]
    trainer = Trainer(max_epochs=2, accelerator="cpu", logger=False, callbacks=callbacks)
    trainer.fit(module, GuideDataModule(samples))

def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(30)

def crash():
    raise ZeroDivisionError

def global_state():
    holders = [sys.modules[name] for name in ("torch.nn.modules.module", "torch.optim.optimizer")]
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        **{
            name: list(hooks)
            for holder in holders
            for name, hooks in vars(holder).items()
            if name.startswith("_global_") and isinstance(hooks, dict)
        },
        "function modes": torch.overrides._get_current_function_mode_stack(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "saved tensor hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "stance": torch._dynamo.eval_frame._stance.stance,
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "log filters": [one for log in loggers for one in getattr(log, "filters", ())],
        "warning filters": list(warnings.filters),
        "profile": sys.getprofile(),
        "streams": (sys.stdout, sys.stderr),
        "environment": dict(os.environ),
        "gradients": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "deterministic": torch.get_deterministic_debug_mode(),
        "filling": torch.utils.deterministic.fill_uninitialized_memory,
        "cudnn": (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark),
        "matmul": torch.get_float32_matmul_precision(),
    }

def changes_since(before):
    return [name for name, value in global_state().items() if value != before[name]]

# Libraries add filters and variables on first use. Should ours have stayed, it must show again.
fit(Sound())
warnings.filters[:] = [one for one in warnings.filters if "torch.compile" not in str(one)]
"""


class Kernel:
    """Runs one cell at a time, as a person does."""

    def __init__(self, client):
        self._client = client

    def run(self, source, raises=None):
        cells = self._client.nb.cells
        cells.append(nbformat.v4.new_code_cell(source.strip()))
        cell = self._client.execute_cell(cells[-1], len(cells) - 1)
        errors = [output for output in cell.outputs if output.output_type == "error"]
        names = [error.ename for error in errors]
        assert names == ([raises] if raises else []), [error.evalue for error in errors]
        return cell


@pytest.fixture(scope="module")
def kernel():
    client = client_for(nbformat.v4.new_notebook())
    client.allow_errors = True
    with tempfile.TemporaryDirectory() as folder, client.setup_kernel(**kernel_options(folder)):
        kernel = Kernel(client)
        kernel.run(PRELUDE)
        yield kernel


def printed(cell):
    return text_of(output for output in cell.outputs if output.get("name") == "stdout")


SOFTMAX_TWICE = """
class Faulty(Sound):
    def step(self, batch):
        return cross_entropy(self.net(batch[0]).softmax(1), batch[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("bar", ["RichProgressBar", "TQDMProgressBar"])
def test_reports_are_whole_lines_of_text_beside_a_bar(kernel, bar):
    kernel.run(SOFTMAX_TWICE)
    lines = printed(kernel.run(f"fit(Faulty(), {bar}())")).splitlines()
    for pattern in (
        r"Setting +Value +From",
        r"seed +0 +module",
        r"Layer \(type.*Output Shape +Param #",
        r"Total params: 67",
        r"warning\[loss-input\] cross_entropy got .* at step 0\.",
        r"  Fix: remove the softmax or sigmoid before it\.",
        r"epoch 0  train_loss .* (long_){20} 1\.0000 .*s",
        r"epoch 1  train_loss .* (long_){20} 1\.0000 .*s",
        r"Memory: process .*",
        r" +net\.0 \(Linear\) +160 B +160 B .*",
        r"Guard: 1 finding\.",
    ):
        assert sum(bool(re.fullmatch(pattern, line)) for line in lines) == 1, pattern


@pytest.mark.slow
def test_a_finding_names_the_cell_and_its_line(kernel):
    number = kernel.run(SOFTMAX_TWICE).execution_count
    assert f"at cell In[{number}], line 3, in step," in printed(kernel.run("fit(Faulty())"))


@pytest.mark.slow
def test_a_device_error_names_the_cell_and_its_line(kernel):
    source = """
class Misplaced(Sound):
    def step(self, batch):
        return super().step((batch[0] * torch.ones(4, device="meta"), batch[1]))
fit(Misplaced())
"""
    cell = kernel.run(source, raises="RuntimeError")
    assert f"cell In[{cell.execution_count}], line 3, in step" in printed(cell)


@pytest.mark.slow
def test_tune_shows_its_progress_and_its_table_as_text(kernel):
    source = """
# Classes import from the working folder, also once that is no longer the kernel's first.
os.mkdir("project"); os.chdir("project")
with open("my_network.py", "w") as file:
    file.write("from lit_guide.demo import DigitNet\\nclass Network(DigitNet): pass")
model = {"model": "my_network.Network", "num_classes": 10}
job = {"model": {"class_path": "lit_guide.ClassificationModule", "init_args": model}}
tune({**job, "data": "lit_guide.demo.Digits", "trainer": {"max_epochs": 9}}, techniques=["tf32"])
"""
    cell = kernel.run(source)
    assert [output.get("name") for output in cell.outputs].count(None) == 1
    assert re.search(r"^\[ *\d+ of 180 s\] starting the job$", text_of(cell.outputs), re.M)
    assert re.search(r"^technique +gain \(95% range\) +step .* verdict", printed(cell), re.M)
    assert "\nMeasured on " in printed(cell)
    assert len(cell.outputs[-1].data["text/plain"]) < 300


# In the middle of a forward pass, a backward pass or a hook, where most is attached.
PLACES = {
    "setup": "module.setup = lambda stage: {}()",
    "the sanity check": "module.net[1].forward = lambda x: {}()",
    "a training step": "module.net[1].forward = lambda x: {}() if module.training else x",
    "the backward pass": "module.net[0].weight.register_hook(lambda gradient: {}())",
    "a hook's own evaluation": (
        "module.spare = torch.nn.Sequential(torch.nn.Identity())\n"
        "module.spare[0].forward = lambda x: {}()\n"
        "module.on_validation_end = lambda: module.global_step and module.spare(torch.ones(2, 4))"
    ),
    "saving": "module.on_save_checkpoint = lambda checkpoint: {}()",
    "teardown": "module.teardown = lambda stage: {}()",
}
# Lightning answers an interrupt with sys.exit.
ENDINGS = {"crash": "ZeroDivisionError", "interrupt": "SystemExit"}


def assert_leaves_nothing(kernel, source, raises=None):
    kernel.run("before = global_state()")
    for _ in range(2):
        kernel.run(source, raises)
        assert printed(kernel.run("print(changes_since(before))")) == "[]\n"


@pytest.mark.slow
@pytest.mark.parametrize("bar", ["RichProgressBar", "TQDMProgressBar"])
def test_rerunning_a_cell_leaves_nothing_behind(kernel, bar):
    assert_leaves_nothing(kernel, f"fit(Sound(), {bar}())")


@pytest.mark.slow
def test_a_finding_that_stops_the_run_leaves_nothing_behind(kernel):
    kernel.run(SOFTMAX_TWICE)
    assert_leaves_nothing(kernel, "fit(Faulty(), Guard(raise_on='warning'))", "GuardError")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("place", PLACES)
def test_a_broken_off_cell_leaves_nothing_behind(kernel, place, ending):
    source = f"module = Sound()\n{PLACES[place].format(ending)}\nfit(module)"
    assert_leaves_nothing(kernel, source, ENDINGS[ending])


@pytest.mark.slow
def test_an_interrupt_as_a_checkpoint_is_opened_spares_the_kernel(kernel):
    source = """
from unittest import mock
writer = torch.serialization._open_zipfile_writer_buffer
with mock.patch.object(writer, "__enter__", lambda self: interrupt()):
    fit(Sound())
"""
    kernel.run(source, raises="SystemExit")
    # The kernel keeps the latest traceback, and with it torch's writer.
    kernel.run("crash()", raises="ZeroDivisionError")
    assert printed(kernel.run("import gc; gc.collect(); print('alive')")) == "alive\n"


@pytest.mark.slow
def test_what_is_left_behind_would_be_seen(kernel):
    source = """
before = global_state()
with torch.nn.modules.module.register_module_forward_pre_hook(print), torch.device("cpu"):
    print(changes_since(before))
"""
    assert printed(kernel.run(source)) == "['_global_forward_pre_hooks', 'function modes']\n"

"""MemoryReport's figure."""

import io

import matplotlib
import pytest
from matplotlib import pyplot
from torch import nn

from lit_guide.callbacks import MemoryReport
from lit_guide.callbacks._memory import picture
from tests.callbacks.memory.jobs import ACTIVATIONS, WEIGHTS, Squares, network, report_of, rows
from tests.helpers import quiet_trainer


@pytest.fixture(autouse=True)
def no_window():
    matplotlib.use("agg")
    yield
    pyplot.close("all")


def test_it_returns_a_figure_with_the_history_and_the_breakdown():
    figure, (history, breakdown) = report_of(Squares).plot()
    assert figure.axes == [history, breakdown]
    assert sorted(set(history.lines[0].get_xdata())) == [1, 2, 3, 4]
    assert breakdown.get_xlabel() == "KiB"
    drawn = {b.get_label().split(":")[0]: sum(b.datavalues) * 1024 for b in breakdown.containers}
    assert (drawn["parameters"], drawn["activations"]) == (WEIGHTS, ACTIVATIONS)


@pytest.mark.parametrize("panels", [1, 2])
def test_it_draws_on_the_axes_that_it_is_given(panels):
    figure, ax = pyplot.subplots(1, panels)
    drawn_on, returned = report_of(Squares).plot(ax=ax)
    assert (drawn_on, pyplot.get_fignums()) == (figure, [figure.number])
    assert returned is ax
    assert all(one.has_data() for one in figure.axes)


def test_a_modules_name_is_not_read_as_a_formula():
    def build():
        net = nn.Sequential()
        net.add_module(r"$\nonsense$", network())
        return Squares(net)

    figure, (_, breakdown) = report_of(build).plot()
    figure.savefig(io.BytesIO())
    assert breakdown.get_yticklabels()[0].get_text() == r"net.$\nonsense$.0 (Linear)"


def test_without_a_fit_there_is_only_the_history():
    report = MemoryReport()
    with pytest.raises(ValueError, match="nothing to plot yet"):
        report.plot()
    quiet_trainer(callbacks=[report]).validate(Squares(), rows(), verbose=False)
    figure, ax = report.plot()
    assert figure.axes == [ax]


def test_bad_axes_and_a_missing_matplotlib_are_explained(monkeypatch):
    report = report_of(Squares)
    with pytest.raises(ValueError, match="one matplotlib Axes"):
        report.plot("memory.png")
    monkeypatch.setattr(picture, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        report.plot()

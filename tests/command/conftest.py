import sys

import pytest


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch, tmp_path):
    """The command imports from the working folder, which the next test must not inherit."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def refusal(capsys):
    """Calls something that must exit with 2 and a short error, and returns the error."""

    def refusal(function, *args, **kwargs):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            function(*args, **kwargs)
        _, found, message = capsys.readouterr().err.partition("error: ")
        assert (stop.value.code, found) == (2, "error: ")
        assert len(message.splitlines()) <= 3, message
        assert len(message) < 600, message
        return message

    return refusal

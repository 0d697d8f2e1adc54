"""Lightning's argument parser, with short errors and a tolerant reading of files."""

import os
from typing import Any, NoReturn

from jsonargparse import Namespace
from jsonargparse.typing import Path_fr
from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from lit_guide._command import blame, messages
from lit_guide._command.config_text import read_config
from lit_guide._command.parse_errors import condense
from lit_guide.callbacks._support.errors import InputError


class GuideParser(LightningArgumentParser):
    """Reads local configs through `read_config`, and reports an error in a few lines."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Or a misspelt flag that happens to start a real one would pass for it.
        super().__init__(*args, **{"allow_abbrev": False, **kwargs})

    @override
    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        if not os.path.isfile(path):
            return super().parse_path(path, *args, **kwargs)
        try:
            text = read_config(os.fspath(path))
        except InputError as error:
            messages.fail(error, status=2)
        with Path_fr(os.fspath(path)).relative_path_context():
            return self.parse_string(text, os.path.basename(path), *args, **kwargs)

    @override
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        if bug := blame.bug_while_importing(ex):
            raise bug from bug.__cause__
        messages.fail(condense(message), status=2)

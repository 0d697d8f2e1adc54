"""Lightning's argument parser, with short errors and a tolerant reading of files."""

import os
import re
from contextlib import suppress
from typing import Any, NoReturn

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from lit_guide._command import blame, messages
from lit_guide._command.config_text import reading_configs
from lit_guide._command.imports import working_folder_pinned
from lit_guide._command.parse_errors import DECIMAL_COMMA, condense


class GuideParser(LightningArgumentParser):
    """Reads configs as editors save them, and reports an error in a few lines."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Or a misspelt flag that happens to start a real one would pass for it.
        super().__init__(*args, **{"allow_abbrev": False, **kwargs})

    @override
    def parse_args(self, *args: Any, **kwargs: Any) -> Any:
        with reading_configs(), working_folder_pinned():
            return self._without_decimal_commas(super().parse_args(*args, **kwargs))

    @override
    def parse_object(self, *args: Any, **kwargs: Any) -> Namespace:
        with reading_configs(), working_folder_pinned():
            return self._without_decimal_commas(super().parse_object(*args, **kwargs))

    @override
    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        with reading_configs(getattr(path, "relative", None) or os.fspath(path)):
            return super().parse_path(path, *args, **kwargs)

    @override
    def get_defaults(self, *args: Any, **kwargs: Any) -> Namespace:
        with reading_configs():
            return super().get_defaults(*args, **kwargs)

    @override
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        if bug := blame.bug_while_importing(ex):
            raise bug from bug.__cause__
        messages.fail(condense(message), status=2)

    def _without_decimal_commas(self, config: Namespace) -> Namespace:
        """An argument that is untyped, or that also takes text, would get `0,5` as a string."""
        for key, value in config.items():
            if not isinstance(value, str) or not DECIMAL_COMMA.fullmatch(value):
                continue
            # `0,1` may also be a list of devices, but `0,01` can't.
            is_number = bool(re.search(r",0\d|[eE]", value)) or key.endswith("val_check_interval")
            with suppress(KeyError):
                is_number = is_number or isinstance(self.get_default(key), float)
            if is_number:
                messages.fail(
                    f"{key}: {value} is not valid. Write decimals with a point.", status=2
                )
        return config

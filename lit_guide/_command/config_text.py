"""Reading a config file as editors really save it.

jsonargparse reads a file in the locale's encoding and hands the text to its loader. So the bytes
are decoded here, and a hook on the loader refuses what YAML would misread or report obscurely.
"""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import yaml
from jsonargparse import get_loader, set_loader
from jsonargparse.typing import Path

from lit_guide._command import messages

_LARGEST_BYTES = 1_000_000
_COMMANDS = ("fit", "validate", "test", "predict")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BAD_LINES = {
    r"```": "this is Markdown's code fence. Remove the lines with ```.",
    r"[ -]*([\w.]+:?)?[\xa0\u2000-\u200b\u202f\u3000]": (
        "there is a no-break or other special space. Type a plain one."
    ),
    r"[ -]*([\w.]+: +)?[\u201c\u2018][^#]*[\u201d\u2019] *(#|$)": (
        "YAML would keep these curly quotes as part of the value. Use straight ones."
    ),
    r'[ -]*([\w.]+: +)?"([A-Za-z]:|\.\.?)\\(?!\\)': (
        "between double quotes, YAML reads a path's backslashes as escapes. Use single quotes."
    ),
    r".*[\x00-\x08\x0b-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]": (
        "there is a control character. Remove it."
    ),
}
_Composer = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_load_yaml = get_loader("yaml")


class _FileText(str):
    """Tells the loader, which also gets the value of each flag, that this is a file, and which."""

    name: str
    is_whole_config: bool


@contextmanager
def reading_configs(whole_config: str | None = None) -> Iterator[None]:
    """Covers `whole_config`, and each YAML file that jsonargparse opens, such as a section's."""
    read_plainly = Path.read_text

    def read(path: Path) -> str:
        is_whole = whole_config is not None and path.relative == whole_config
        is_config = is_whole or path.relative.lower().endswith((".yaml", ".yml"))
        # A URL and standard input have no such file.
        if not is_config or not os.path.exists(path.absolute):
            return read_plainly(path)
        text = _FileText(_decode(path))
        text.name, text.is_whole_config = path.relative, is_whole
        return text

    with patch.object(Path, "read_text", read):
        yield


def _decode(path: Path) -> str:
    with open(path.absolute, "rb") as file:
        content = file.read(_LARGEST_BYTES + 1)
    if len(content) > _LARGEST_BYTES:
        _refuse(f"{path.relative} is over 1 MB, too large for a config. Check the path.")
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        _refuse(f"{path.relative}, line {line}: this isn't UTF-8 text. Save it as UTF-8.")
    if "\0" in text:
        _refuse(f"{path.relative} isn't UTF-8 text. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def _load(text: str) -> Any:
    """Leaves alone whatever `reading_configs` did not read, and so every other parser."""
    if not isinstance(text, _FileText):
        return _load_yaml(text)
    lines = text.split("\n")
    for number, line in enumerate(lines, start=1):
        for pattern, problem in _BAD_LINES.items():
            if re.match(pattern, line):
                _refuse(f"{text.name}, line {number}: {problem}")
    try:
        root = yaml.compose(str(text), Loader=_Composer)
        if text.is_whole_config:
            _check_sections(text.name, root)
        _check_keys(text.name, root, set())
        return _without_bare_headings(_load_yaml(str(text)))
    except yaml.MarkedYAMLError as error:
        _refuse(f"{text.name}, {_describe(error, lines)}")


set_loader("yaml", _load, exceptions=(yaml.YAMLError,))


def _without_bare_headings(value: Any, headings: tuple[str, ...] = ("trainer", "init_args")) -> Any:
    """With all its lines commented out, a section is null, which jsonargparse trips over."""
    if isinstance(value, list):
        return [_without_bare_headings(item, headings) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        # Below the top, `trainer` may be the name of any argument.
        key: _without_bare_headings(item, headings if key in _COMMANDS else ("init_args",))
        for key, item in value.items()
        if item is not None or key not in headings
    }


def _describe(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    # An open quote or bracket is noticed only lines later.
    is_unclosed = re.search("quoted scalar|flow (mapping|sequence)|simple key", str(error.context))
    mark = error.context_mark if is_unclosed else error.problem_mark
    number = min(mark.line + 1 if mark else 1, len(lines))
    if re.match(r"[ -]*\t", lines[number - 1]) and not is_unclosed:
        return f"line {number}: YAML doesn't allow a tab here. Use spaces."
    for near in (number, number - 1):
        if near and re.match(r"[ -]*[\w.]{2,}:[^\s/]", lines[near - 1]):
            return f"line {near}: YAML needs a space after the colon. Add one."
    if "another document" in str(error.problem):
        return f"line {number}: `---` starts a second document. Remove it, or pass two --config."
    if isinstance(error, yaml.constructor.ConstructorError):
        return f"line {number}: {error.problem}. Use plain values, lists and mappings."
    return f"line {number}: {error.problem}. Check the indentation, quotes and colons there."


def _check_sections(name: str, root: yaml.Node | None) -> None:
    if root is None or root.value == "":
        _refuse(f"{name} is empty. A config needs at least one section, such as `model:`.")
    if not isinstance(root, yaml.MappingNode):
        _refuse(f"{name} has no sections. Give it keys such as `model:` and `data:`.")


def _check_keys(name: str, node: yaml.Node | None, visited: set[int]) -> None:
    if id(node) in visited or not isinstance(node, yaml.CollectionNode):
        return
    visited.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(name, item, visited)
        return
    lines: dict[str, int] = {}
    for key, value in node.value:
        line, text = key.start_mark.line + 1, str(key.value)
        # In {lr: 0,1}, the comma starts a key of its own.
        if node.flow_style and value.value == "" and re.fullmatch(r"\d+([eE][-+]?\d+)?", text):
            _refuse(f"{name}, line {line}: a comma splits a number. Write decimals with a point.")
        # YAML would keep the second and drop the first without a word.
        if text in lines and text != "<<":
            _refuse(
                f"{name}, line {line}: {text!r} is given twice, first on line {lines[text]}. "
                "Keep one of them."
            )
        lines[text] = line
        _check_keys(name, value, visited)


def _refuse(message: str) -> NoReturn:
    # jsonargparse would take an exception for one type of a union that didn't fit, and go on.
    messages.fail(message, status=2)

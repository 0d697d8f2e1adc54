"""Reading a config file as editors really save it."""

import codecs
import os
import re

import yaml

from lit_guide.callbacks._support.errors import InputError

_LARGEST_BYTES = 1_000_000
# What comes along with text that was copied from a web page or a chat.
_PASTED = {
    r"```": "this is Markdown's code fence. Remove the lines with ```.",
    r"[ -]*([\w.]+:?)?[\xa0\u2000-\u200b\u202f\u3000]": (
        "there is a no-break or other special space. Type a plain one."
    ),
    r"[ -]*([\w.]+: +)?[\u201c\u2018][^#]*[\u201d\u2019] *(#|$)": (
        "YAML would keep these curly quotes as part of the value. Use straight ones."
    ),
}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_config(path: str) -> str:
    """Returns the file's text, having refused what YAML would misread or report obscurely."""
    with open(path, "rb") as file:
        content = file.read(_LARGEST_BYTES + 1)
    name = os.path.basename(path)
    if len(content) > _LARGEST_BYTES:
        raise InputError(f"{name} is over 1 MB, too large for a config. Check the path.")
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: this isn't UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{name} isn't UTF-8 text. Save it as UTF-8.")
    for number, line_text in enumerate(text.splitlines(), start=1):
        for pattern, problem in _PASTED.items():
            if re.match(pattern, line_text):
                raise InputError(f"{name}, line {number}: {problem}")
    _check_structure(name, text)
    return text


def _check_structure(name: str, text: str) -> None:
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"{error.problem}. Check the indentation, quotes and colons there."
        if "'\\t'" in str(error.problem):
            problem = "YAML doesn't allow a tab here. Use spaces."
        raise InputError(f"{name}, line {line}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{name}, line {line}: there is a control character. Remove it.") from None
    if root is None:
        raise InputError(f"{name} is empty. A config needs at least a `model:` section.")
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{name} has no sections. Give it keys such as `model:` and `data:`.")
    _check_node(name, root, set())


def _check_node(name: str, node: yaml.Node, visited: set[int]) -> None:
    if id(node) in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_node(name, item, visited)
        return
    lines: dict[str, int] = {}
    for key, value in node.value:
        line, text = key.start_mark.line + 1, str(key.value)
        # YAML would keep the second and drop the first without a word.
        if text in lines and text != "<<":
            raise InputError(
                f"{name}, line {line}: {text!r} is given twice, first on line {lines[text]}. "
                "Keep one of them."
            )
        lines[text] = line
        _check_node(name, value, visited)

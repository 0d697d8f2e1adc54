"""Boils jsonargparse's account of every type that it tried down to the cause and a fix."""

import inspect
import re
import sys
from collections.abc import Callable

from lightning.pytorch import Trainer

from lit_guide.callbacks._support.errors import suggestion

DECIMAL_COMMA = re.compile(r"[-+]?\d+(\.\d{3})*,\d+([eE][-+]?\d+)?")
_SECTIONS = ("model", "data", "trainer", "seed_everything", "ckpt_path", "config")


def condense(message: str) -> str:
    """Returns one or two sentences. A message of an unknown form keeps its first lines."""
    place = ".".join(re.findall(r'Parser key "([^"]+)"', message))
    for explain in _EXPLAINERS:
        if explanation := explain(message):
            return f"{place}: {explanation}" if place else explanation
    return "\n".join(line[:200] for line in message.splitlines()[:8])


def _unknown_key(message: str) -> str | None:
    found = re.search(
        r"Option '(.+?)' is not accepted|does not accept option '(.+?)'"
        r"|[Kk]ey '(.+?)' is not expected|[Uu]nrecognized arguments: -*([^\s=]+)",
        message,
    )
    if found is None:
        return None
    key = next(group for group in found.groups() if group)
    classes = re.findall(r"class_path[ =]'(.+?)'", message[: message.find("\n", found.end())])
    if classes:
        known = [*_parameters(_imported(classes[-1])), "init_args", "class_path"]
        advice = suggestion(key.partition(".")[0], known)
        return f"{classes[-1]} has no argument {key!r}.{advice or ' Remove it.'}"
    section, _, rest = key.partition(".")
    if section == "trainer":
        advice = suggestion(rest, _parameters(Trainer))
    elif section in ("optimizer", "lr_scheduler", "scheduler"):
        advice = " The optimizer and the scheduler go under model.init_args."
    else:
        advice = "" if section in _SECTIONS else suggestion(section, _SECTIONS)
    return f"There is no option {key!r}.{advice or ' --help lists the options.'}"


def _unknown_class(message: str) -> str | None:
    if found := re.search(r"module '(.+?)' has no attribute '(.+?)'", message):
        names = dir(sys.modules[found[1]]) if found[1] in sys.modules else []
        advice = suggestion(found[2], names) or " Check the class_path."
        return f"{found[1]} has no class {found[2]!r}.{advice}"
    if found := re.search(r"No module named '(.+?)'", message):
        paths = re.findall(r"class_path '(.+?)'", message[: found.start()])
        needed = paths[-1] if paths and paths[-1].startswith(found[1]) else "the class"
        return (
            f"Can't import {needed}: there is no module {found[1]!r}. Check the class_path, and "
            "install the module or run from the folder that holds it."
        )
    if found := re.search(r"Expected a dot import path string: (\S+)", message):
        return f"The class {found[1]!r} is unknown. Give its full path, as in torch.optim.AdamW."
    if found := re.search(
        r"Expected '(\S+)' to be a function that returns .*?(\w+)'?>?\.", message
    ):
        return f"{found[1]} must say what it returns. Annotate it with `-> {found[2]}`."
    if found := re.search(r"Import path (\S+) does not correspond to a subclass of (\w+)", message):
        return f"{found[1]} is not a {found[2]}. Name a class that is."
    return None


def _missing_argument(message: str) -> str | None:
    found = re.search(r"the following arguments are required: (.+)", message)
    if found is None:
        return None
    if re.fullmatch(r"\w+\.model", found[1]):
        return "There is no model. Pass --config FILE with a `model:` section, or --model CLASS."
    innermost = message[: found.start()].rpartition("Parser key")[2]
    classes = re.findall(r"class_path '(.+?)'", innermost)
    owner = classes[-1] if classes else "It"
    return f"{owner} needs {found[1]}. Add what is missing under its init_args."


def _missing_file(message: str) -> str | None:
    found = re.fullmatch(
        r'Parser key "config": (File does not exist|Path is not a file): .+', message
    )
    return found and f"{message.partition(': ')[2]}. Give the path of a YAML file."


def _wrong_encoding(message: str) -> str | None:
    is_wrong = "codec can't decode" in message
    return "The file that it names isn't UTF-8 text. Save it as UTF-8." if is_wrong else None


def _wrong_length(message: str) -> str | None:
    found = re.search(r"Expected a tuple with (\d+) elements\. Got value: (\[.*?\])", message)
    return found and (
        f"{found[2][:80]} is not valid. Give {found[1]} values, and write decimals with a point."
    )


def _wrong_type(message: str) -> str | None:
    kinds = re.findall(r"Expected an? (?:<class '(\w+)'>|typing\.Literal\[(.+?)\])", message)
    allowed = [name or choices for name, choices in kinds if name != "NoneType"]
    value = re.search(r"(?:Given|Got) value: (.*?)(?:\. Got value: .*)?$", message, re.MULTILINE)
    if not allowed or value is None:
        return None
    advice = " Write decimals with a point." if DECIMAL_COMMA.fullmatch(value[1]) else ""
    if "tuple" in allowed and value[1].startswith("("):
        advice = " Write it in square brackets."
    return f"{value[1][:80]} is not valid. Expected {' or '.join(dict.fromkeys(allowed))}.{advice}"


_EXPLAINERS: tuple[Callable[[str], str | None], ...] = (
    _missing_file,
    _wrong_encoding,
    _unknown_key,
    _unknown_class,
    _missing_argument,
    _wrong_length,
    _wrong_type,
)


def _imported(class_path: str) -> object:
    module, _, name = class_path.rpartition(".")
    return getattr(sys.modules.get(module), name, None)


def _parameters(cls: object) -> list[str]:
    """The constructor's arguments, and those of its bases, which it may pass on."""
    constructors = (vars(base).get("__init__") for base in getattr(cls, "__mro__", ())[:-1])
    return [name for init in constructors if init for name in inspect.signature(init).parameters]

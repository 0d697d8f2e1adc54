"""The names of layers and weights, with and without `torch.compile`."""


def uncompiled(name: str) -> str:
    """The dotted name without the `_orig_mod` that each compiled wrapper adds to it."""
    if "_orig_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part != "_orig_mod")

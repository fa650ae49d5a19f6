"""Says which modules an adapter's config names, by PEFT's rules."""

import re

from specfast.checkpoint.fields import Fields


def _matches(config: Fields, key: str, module: str) -> bool:
    """A text in the config is a regular expression for the whole name. A list has the names' last parts."""
    if not isinstance(pattern := config.get(key), str):
        return any(f".{module}".endswith(f".{name}") for name in config.listed(key))
    try:
        return re.fullmatch(pattern, module) is not None
    except re.error as error:
        raise config.refuse(f"its {key} is no regular expression ({error})") from error


def is_saved_whole(config: Fields, module: str) -> bool:
    """Says whether the module, or one that contains it, was trained in full."""
    return any(f".{name}." in f".{module}." for name in config.listed("modules_to_save"))


def is_target_parameter(config: Fields, parameter: str) -> bool:
    return any(f".{parameter}".endswith(f".{name}") for name in config.listed("target_parameters"))


def is_target(config: Fields, module: str) -> bool:
    """Says whether the module gets a low-rank update."""
    if not _matches(config, "target_modules", module) or _matches(config, "exclude_modules", module):
        return False
    layers = config.listed("layers_to_transform")
    layer = re.search(r"\.(\d+)\.", module)
    return not layers or (layer is not None and int(layer[1]) in layers)

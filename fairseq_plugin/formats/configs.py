"""Reads a YAML config as its author meant it."""

from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"


class ConfigLoader(yaml.SafeLoader):
    """Refuses a repeated key, skips an empty group, and keeps words such as `no` and `1.10`.

    The config's schema then converts such a word if its key takes a number, or true and false.
    """

    def get_single_data(self) -> Any:
        config = super().get_single_data()
        if isinstance(config, dict):
            return {key: value for key, value in config.items() if value is not None}
        return config

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        is_converted = node.tag.removeprefix(_TAG) in ("bool", "int", "float", "timestamp")
        is_exact = isinstance(value, int | float) and str(value).lower() == str(node.value).lower()
        return node.value if is_converted and not is_exact else value

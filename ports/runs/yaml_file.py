"""Reading the YAML files that people type."""

from pathlib import Path
from typing import Any

import yaml

from ports.errors import PortsError

MAX_BYTES = 4 << 20


class TextLoader(yaml.BaseLoader):
    """Keeps every value as text, for the schema to parse: YAML's own guess for `010` is 8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, "a key must be text", key_node.start_mark)
            key = key_node.value.replace("-", "_")  # the flag is --batch-size
            if key in mapping:
                raise yaml.MarkedYAMLError(None, None, f"{key} is set twice", key_node.start_mark)
            mapping[key] = self.construct_object(value_node, deep=True)
        return mapping

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> Any:
        unset = getattr(node, "style", None) is None and node.value in ("", "~", "null")
        return None if unset else node.value


def read_mapping(path: Path) -> dict[str, Any]:
    """The keys of the file that have a value."""
    if path.stat().st_size > MAX_BYTES:
        raise PortsError(f"{path} is larger than {MAX_BYTES >> 20} MB, the limit for settings.")
    try:
        content = yaml.load(path.read_bytes(), TextLoader) or {}
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise PortsError(f"{path}{line}: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise PortsError(f"{path} is not plain text; save it as UTF-8.") from error
    except RecursionError:
        raise PortsError(f"{path} is nested too deeply.") from None
    if not isinstance(content, dict):
        raise PortsError(f"{path} must hold `key: value` lines, with a space after the colon.")
    return content

"""The base class of all settings models, and the YAML reader for settings files. Errors are one line."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.core.files import TextFile, read_text

SettingsT = TypeVar("SettingsT", bound=BaseModel)

MAX_YAML_BYTES = 1 << 20
MAX_YAML_DEPTH = 20
MAX_YAML_NODE_COUNT = 200_000


class Settings(BaseModel):
    # A command uses few of the models that it imports, so each is built on first use.
    model_config = ConfigDict(
        defer_build=True, frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        if data is None:  # a YAML section with every line commented out
            return {}
        if not isinstance(data, Mapping):
            return data
        values = {str(key).lower(): value for key, value in data.items()}
        if len(values) < len(data):
            raise ValueError("a key is given twice, in different letter case: remove one")
        for key in values:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}': {suggest_choice(key, cls.model_fields)}")
        return values


def validate_settings(model: type[SettingsT], values: Any, source: object) -> SettingsT:
    """Build `model` from `values`. The first validation error is raised as InputError, prefixed by `source`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        key_path = ".".join(map(str, details["loc"]))
        if details["type"] == "value_error":
            reason = str(details["ctx"]["error"])
        elif details["type"] == "missing":
            reason = "this value is required"
        elif details["type"] == "model_type":
            reason = f"expected lines of 'key: value', not {details['input']!r:.60}"
        else:
            reason = f"{details['msg'].replace('Input', 'the value')}, not {details['input']!r:.60}"
        raise InputError(": ".join(filter(None, (str(source), key_path, reason)))) from None


def to_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def split_commas(value: Any) -> Any:
    """Split a comma-separated string, as in a command-line or launch argument. Other values pass through."""
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


NameList = Annotated[tuple[str, ...], BeforeValidator(split_commas)]


def read_yaml(path: TextFile) -> Any:
    """Parse a YAML file with the safe loader. Duplicate keys, and excessive size, depth or aliasing, are errors.

    ruamel.yaml is no substitute: as YAML 1.2 it reads `no` as a string, and as YAML 1.1 it reads the names `y` and `n`
    as booleans. It also misses duplicate keys in a mapping that has a merge key.
    """
    import yaml

    class DepthLimitedLoader(yaml.SafeLoader):
        """Checks the depth while parsing, since PyYAML's time grows with the square of the depth."""

        def get_event(self) -> Any:
            if len(self.marks) > MAX_YAML_DEPTH:  # one mark per open collection
                raise RecursionError
            return super().get_event()  # type: ignore[no-untyped-call]

    if isinstance(path, Path) and path.is_file() and path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is over {MAX_YAML_BYTES >> 20} MB, too large for a settings file: check the path")
    try:
        loader = DepthLimitedLoader(read_text(path))
        if (root := loader.get_single_node()) is None:
            return None
        _check_yaml_nodes(root, path)
        return loader.construct_document(root)
    except RecursionError:
        raise InputError(f"{path} nests deeper than {MAX_YAML_DEPTH} levels: check its brackets") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}, line {mark.line + 1}" if mark else path
        reason = " ".join(str(getattr(error, "problem", error)).split())
        raise InputError(f"{location}: not valid YAML ({reason}): check quotes, and indent with spaces") from None


def _check_yaml_nodes(root: Any, path: TextFile) -> None:
    """Reject duplicate keys. Aliases are followed, so the node limit also stops recursive and exponential ones."""
    stack = [root]
    for _ in range(MAX_YAML_NODE_COUNT):
        if not stack:
            return
        node = stack.pop()
        if node.id == "sequence":
            stack += node.value
        elif node.id == "mapping":
            keys = set()
            for key, value in node.value:
                if str(key.value) in keys:
                    raise InputError(
                        f"{path}, line {key.start_mark.line + 1}: '{key.value}' is given twice: remove one"
                    )
                keys.add(str(key.value))
                stack.append(value)
        if len(stack) > MAX_YAML_NODE_COUNT:
            break
    raise InputError(f"{path} expands to over {MAX_YAML_NODE_COUNT} values: remove the repeated aliases")

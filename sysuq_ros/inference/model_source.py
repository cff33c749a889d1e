"""A reference to a Python model: an object, or its name as `package.module:name`. Only `load` imports a module."""

import importlib
import re
import sys
import uuid
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import Any

import cloudpickle

from sysuq_ros.core.errors import InputError, summarize_error
from sysuq_ros.core.pickling import pickle_with_package

IMPORT_NAME_PATTERN = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d][\w.]*(?<!\.onnx)", re.IGNORECASE)
PREDICT_METHODS = ("__call__", "predict", "predict_batch")


class PythonModelSource:
    """A source equals only its copies, since an object's weights can change between studies.

    It is no dataclass, because pydantic would dump that as a dict.
    """

    def __init__(
        self, name: str, instance: Any = None, directory: Path = Path(), token: str = "", is_remote: bool = False
    ) -> None:
        self.name = name
        self.instance = instance  # None if `name` is to be imported
        self.directory = directory  # where the module is searched besides `sys.path`
        self.token = token or uuid.uuid4().hex
        self.is_remote = is_remote  # unpickled on a worker, where `instance` is still its pickle

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PythonModelSource) and self.token == other.token

    def __hash__(self) -> int:
        return hash(self.token)

    def with_directory(self, directory: Path) -> "PythonModelSource":
        return PythonModelSource(self.name, self.instance, directory)

    def load(self) -> Any:
        """Return the model object. Importing its module runs that module's code."""
        try:
            if self.instance is None:
                return self._import_instance()
            return cloudpickle.loads(self.instance) if self.is_remote else self.instance
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"the model {self.name} cannot be imported ({type(error).__name__}: {summarize_error(error)}): name it "
                f"as package.module:name, with the package installed or in {self.directory.absolute()}"
            ) from error

    def _import_instance(self) -> Any:
        module_name, _, attribute_path = self.name.partition(":")
        directory = self.directory.resolve()
        if str(directory) not in sys.path:
            sys.path.append(str(directory))
        importlib.invalidate_caches()
        # A worker outlives a study, and the module may load other weights by now.
        is_stale = self.is_remote and module_name in sys.modules
        module = importlib.reload(sys.modules[module_name]) if is_stale else importlib.import_module(module_name)
        local_file = directory.joinpath(*module_name.split(".")).with_suffix(".py")
        if local_file.is_file() and not local_file.samefile(getattr(module, "__file__", None) or directory):
            raise InputError(
                f"another module called {module_name} is imported in place of {local_file}: rename that file"
            )
        return reduce(getattr, attribute_path.split("."), module)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Pickle the instance as bytes, so that a scheduler needs none of its imports."""
        pickled = self.instance
        if self.instance is not None and not self.is_remote and (pickled := pickle_with_package(self.instance)) is None:
            raise InputError(
                f"the model {self.name} cannot be pickled for a worker: put it in a module that the workers have, and "
                "give `model=` as package.module:name"
            )
        return PythonModelSource, (self.name, pickled, self.directory.absolute(), self.token, True)


def parse_model(value: Any) -> Path | PythonModelSource | None:
    """Return the path of an ONNX file, or the source of a Python model. Raise ValueError for any other `value`."""
    if value is None or isinstance(value, PythonModelSource):
        return value
    if isinstance(value, str | PathLike):
        path = Path(value)
        return PythonModelSource(str(path)) if IMPORT_NAME_PATTERN.fullmatch(str(path)) else path
    if not is_model_object(value):
        raise ValueError(f"{value!r:.60} is not a model: give an ONNX file, a function, or package.module:name")
    name = getattr(value, "__qualname__", type(value).__qualname__).rpartition("<locals>.")[2]
    return PythonModelSource(name, value)


def is_model_object(value: Any) -> bool:
    """Return whether `value` can predict. A class cannot, although it is callable."""
    return not isinstance(value, type) and any(callable(getattr(value, name, None)) for name in PREDICT_METHODS)

"""Pickle a user's object for a process in which the user's package is not installed."""

import sys
from typing import Any

import cloudpickle

# cloudpickle already pickles __main__ by value, and a worker imports the others.
LIBRARY_PACKAGES = ("__main__", "functools", "sysuq_ros", "torch", "torchvision", "ultralytics")


def get_package_name(value: Any) -> str:
    return (getattr(value, "__module__", None) or "__main__").split(".")[0]


def pickle_with_package(value: Any) -> bytes | None:
    """Pickle `value` with the parts of its package that it uses, or return None if that fails."""
    package = get_package_name(value)
    module = None if package in LIBRARY_PACKAGES else sys.modules.get(package)
    if module:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception:  # the exception type depends on the unpicklable object
        return None
    finally:
        if module:
            cloudpickle.unregister_pickle_by_value(module)

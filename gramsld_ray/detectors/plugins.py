"""Plug-in detectors, named by an import path `module:Class`."""

import importlib
import inspect
import sys
from pathlib import Path

from gramsld_ray.errors import GramsldError


def import_plugin[Base](path: str, base: type[Base], directory: str) -> type[Base]:
    """Import the subclass of `base` that `path` names, from `sys.path` or else from `directory`."""
    module_name, _, name = path.partition(":")
    if module_name == "__main__":
        raise GramsldError(f"Workers cannot import the detector {path}; move it from the script into a module.")
    if directory not in sys.path:
        sys.path.append(directory)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # Import-time code may raise anything.
        raise GramsldError(f"Cannot import the detector {path}: {type(error).__name__}: {error}.") from error
    # `getattr` could run the module's `__getattr__`.
    plugin_class = vars(module).get(name)
    if plugin_class is None:
        raise GramsldError(f"There is no detector {path}: the module {module_name} has no {name}.")
    if not (isinstance(plugin_class, type) and issubclass(plugin_class, base)):
        raise GramsldError(f"The detector {path} must be a subclass of {base.__module__}.{base.__name__}.")
    if missing := sorted(getattr(plugin_class, "__abstractmethods__", ())):
        raise GramsldError(f"The detector {path} lacks {' and '.join(missing)}.")
    return plugin_class


def read_class_source(plugin_class: type) -> bytes:
    """Read the file that defines `plugin_class`."""
    return Path(inspect.getfile(plugin_class)).read_bytes()


def check_import_allowed(path: str, allowed_path: str | None, model_directory: object) -> None:
    """Raise unless `path` is `allowed_path` or is imported already: a stored file must never cause an import."""
    module_name = path.partition(":")[0]
    if path != allowed_path and module_name not in sys.modules:
        raise GramsldError(
            f"The model in {model_directory} needs the module {module_name}, and importing it runs its code; "
            f"if you trust it, add `--detector {path}`, or in Python import it first."
        )

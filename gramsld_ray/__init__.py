"""Auto-labelling for object detection: Gram-SLD co-training on Ray.

`__init__.pyi` lists the public names. They load on first use, since each Ray worker and `gramsld --help` import this
package and need none of them.
"""

from typing import Any

import lazy_loader

from gramsld_ray.config.platforms import check_platform

_load_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name in __all__ and name != "GramsldError":
        check_platform()
    return _load_attribute(name)

"""A low-precision debugger for JAX: `import fp8debug as fd`.

Names load on first use, so that `fp8debug --version` and the pytest plugin do not import JAX.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fp8debug._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # `from fp8debug import compat` asks here first, perhaps while the API is half imported.
        if name == "__all__" or not (name.startswith("_") or name in ("compat", "messages")):
            api = importlib.import_module("fp8debug._api")
            if name == "__all__" or name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module 'fp8debug' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]

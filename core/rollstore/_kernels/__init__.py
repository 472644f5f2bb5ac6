"""The inner loops of a read: compiled where the install could build them, and in NumPy otherwise.

Both add floats in the same order, so one seed gives the same samples on both.
"""

import contextlib
import importlib
import os
from typing import TYPE_CHECKING

from rollstore._kernels import twins

compiled = None
if os.environ.get("ROLLSTORE_KERNELS", "").lower() != "numpy":
    with contextlib.suppress(ImportError):
        compiled = importlib.import_module("rollstore._kernels.native")

IN_USE = "compiled" if compiled else "numpy"

if TYPE_CHECKING:
    kernels = twins
else:
    kernels = compiled or twins

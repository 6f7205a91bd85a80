"""Device placement for JAX: run parts of one program on different devices, with gradients."""

from devplace import testing as testing
from devplace._chunks.chunked import chunked as chunked
from devplace._chunks.jacfwd import jacfwd as jacfwd
from devplace._core.errors import PlacementError as PlacementError
from devplace._core.overrides import override as override
from devplace._core.prices import speeds as speeds
from devplace._jit.jit import jit as jit
from devplace._jit.orchestrate import orchestrate as orchestrate
from devplace._nojit.nojit import nojit as nojit
from devplace._on import experimental_rules as _extras  # noqa: F401  Importing it registers rules.
from devplace._on import rules as _rules  # noqa: F401  Importing it registers them.
from devplace._on.on import on as on
from devplace._on.transfer import transfer as transfer
from devplace._report.autoplace import autoplace as autoplace
from devplace._report.profile import profile as profile

__version__ = "0.1.0"

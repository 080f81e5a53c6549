"""nnrt's `onnxruntime`. Subpackages such as `quantization` are the real package's, if it is installed."""

from nnrt import compat as _compat
from nnrt.compat import *
from nnrt.io.import_redirection import find_real_directories

from . import capi

__path__ += find_real_directories(__name__)
__version__ = _compat.__version__

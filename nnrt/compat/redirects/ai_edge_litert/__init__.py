"""nnrt's `ai_edge_litert`. Modules other than `interpreter` are the real package's, if it is installed."""

from nnrt.io.import_redirection import find_real_directories

__path__ += find_real_directories(__name__)
__version__ = "2.5.1"

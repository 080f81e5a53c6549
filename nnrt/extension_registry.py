"""The registered extensions by name. Unlike `extensions`, it is importable without the graph builder."""

from typing import Any

EXTENSIONS: dict[str, Any] = {}
"""Each value is an `Extension`."""

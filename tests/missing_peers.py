"""A pytest plugin that skips the tests that need ONNX Runtime or LiteRT, on a Python for which they have no build."""

import importlib.util
import sys
import traceback

import pytest

MISSING_PEERS = [name for name in ("onnxruntime", "ai_edge_litert") if not importlib.util.find_spec(name)]
requires_onnxruntime = pytest.mark.skipif("onnxruntime" in MISSING_PEERS, reason="onnxruntime is not installed")
"""For a test whose subject handles the import error itself."""


def is_lazy_import(importer, imported, names):
    """Tests import missing peers lazily, so that only those that use one are skipped, and not their whole modules."""
    needs_peer = imported.partition(".")[0] in MISSING_PEERS or (
        "ai_edge_litert" in MISSING_PEERS and imported.startswith("tests.frontends.tflite")
    )
    return needs_peer and (importer or "").startswith("tests.")


if MISSING_PEERS and sys.version_info >= (3, 15):
    sys.set_lazy_imports_filter(is_lazy_import)
    sys.set_lazy_imports("all")


def skip_if_peer_is_missing(report, details):
    """Turn the failed `report` into a skip if `details` has the import error of a missing peer, from any process."""
    for name in MISSING_PEERS:
        if f"No module named '{name}'" in details:
            report.outcome, report.longrepr = "skipped", (__file__, 0, f"{name} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return skip_if_peer_is_missing(report, report.longreprtext) if report.failed else report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if report.failed and call.excinfo:
        return skip_if_peer_is_missing(report, "".join(traceback.format_exception(call.excinfo.value)))
    return report

import os

import pytest

os.environ["NNRT_VERIFY"] = "1"  # Verify every plan, in child processes too.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_configure(config):
    # A conftest's hooks are not called for a directory whose own conftest fails to import.
    config.pluginmanager.import_plugin("tests.missing_peers")


@pytest.fixture(autouse=True, scope="session")
def oversubscription():
    from tests.support import allow_oversubscription  # nnrt reads the variables above on import.

    with allow_oversubscription():
        yield


@pytest.fixture(autouse=True)
def finish_background_plans(request, monkeypatch):
    """Keep a test's background plans from running under the next test's settings.

    Only the tests of tests/execution race with them. Elsewhere an exact plan takes over at a fixed call, so that two
    runtimes that get the same calls give the same bits.
    """
    from nnrt.execution.planner_threads import join_planner_threads
    from nnrt.execution.variants import Variants

    plan_in_background = Variants.plan_in_background

    def plan_and_wait(self, arrays):
        plan_in_background(self, arrays)
        join_planner_threads()

    if request.path.parent.name != "execution":
        monkeypatch.setattr(Variants, "plan_in_background", plan_and_wait)

    yield
    join_planner_threads()

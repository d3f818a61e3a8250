import pytest

from tests.devices import simulator
from tests.helpers import ROOT, run_in_processes


def run_pytest(rank, *test_files):
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", "inner"]
    assert pytest.main([*options, *map(str, test_files)]) == 0


@pytest.mark.skipif(not simulator.IS_SUPPORTED, reason="this torch has no Python backends")
def test_simulated_device_suite():
    """Run the tests in a subprocess, since the device cannot be unregistered."""
    test_files = [ROOT / "tests" / "devices" / name for name in ("scoring.py", "training.py")]
    run_in_processes(run_pytest, *test_files, process_count=1)

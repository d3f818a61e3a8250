import os
import runpy

from lightning.pytorch.plugins.environments import LightningEnvironment

from tests.helpers import run_in_processes


def run_script_as_rank(rank, port):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT=str(port))  # as an external launcher does
    runpy.run_module("tests.callbacks.two_processes", run_name="__main__")


def test_ddp_matches_single_process():
    output = run_in_processes(run_script_as_rank, LightningEnvironment().main_port)
    assert "rank 0 passed" in output
    assert "rank 1 passed" in output

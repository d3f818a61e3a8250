import re
import runpy

import pytest

from tests.helpers import ROOT, run_python

COLD_START_EXAMPLE = "own_trainer.py"


@pytest.mark.usefixtures("wandb_teardown")
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_scores_above_chance(example, capsys):
    if example.name == COLD_START_EXAMPLE:
        output = run_python(example).stdout
    else:
        runpy.run_path(str(example), run_name="__main__")
        output = capsys.readouterr().out
    scores = re.findall(r"score (\d\.\d{3})$", output, re.MULTILINE)
    assert scores
    assert all(float(score) > 0.3 for score in scores)

import os
from pathlib import Path

import numpy as np
import pytest

from sfda_lightning.cli import main
from sfda_lightning.outputs import check_output_path_is_safe_to_write
from tests.helpers import make_blobs


def run_score(*options):
    features, target = make_blobs([10, 10], 4)
    np.savez("features.npz", features=features, target=target)
    return main(["score", "features.npz", *options])


@pytest.mark.parametrize("option", ["--csv", "--html"])
def test_invalid_output_path_fails_early(option, capsys):
    Path("labels.csv").write_text("path,label\n")
    Path("link").symlink_to("labels.csv")
    for name in ("labels.csv", "link", "labels.csv/below", "."):
        assert run_score(option, name) == 1
    assert Path("labels.csv").read_text() == "path,label\n"
    assert capsys.readouterr().out == ""


def test_duplicate_output_paths_rejected():
    assert run_score("--csv", "out", "--html", "./out") == 1


@pytest.mark.parametrize("has_extended_attributes", [True, False])
@pytest.mark.parametrize("option", ["--csv", "--html"])
def test_only_unedited_output_is_replaced(option, has_extended_attributes, monkeypatch):
    if not has_extended_attributes:  # as on macOS and Windows
        monkeypatch.delattr(os, "setxattr", raising=False)
        monkeypatch.delattr(os, "getxattr", raising=False)
    assert [run_score(option, "out"), run_score(option, "out")] == [0, 0]
    with pytest.raises(FileExistsError):
        check_output_path_is_safe_to_write(Path("out"), "table of predictions")
    edited_content = Path("out").read_bytes() + b"a note\n"
    for path in (Path("out"), Path("same_header")):
        path.write_bytes(edited_content)
        assert run_score(option, str(path)) == 1
        assert path.read_bytes() == edited_content


def test_overwrite_symlink_and_fifo():
    Path("link").symlink_to("new/real.csv")
    os.mkfifo("pipe")
    read_descriptor = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert [run_score("--csv", name) for name in ("link", "link", "pipe")] == [0, 0, 0]
    assert os.read(read_descriptor, 10_000) == Path("new/real.csv").read_bytes()
    assert Path("link").is_symlink()
    assert Path("pipe").is_fifo()
    os.close(read_descriptor)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_disk_full_keeps_other_outputs(capsys):
    assert run_score("--csv", "/dev/full", "--html", "page.html") == 1
    assert "in /dev/full" in capsys.readouterr().err
    check_output_path_is_safe_to_write(Path("page.html"), "report")
    assert "features.npz" in Path("page.html").read_text()

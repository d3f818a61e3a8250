"""The Hub's real client, against a server on the loopback interface."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from sfda_lightning.backbones import load_backbone
from sfda_lightning.backbones.vision.timm_backbone import TimmBackbone
from sfda_lightning.backbones.vision.transformers_backbone import load_transformers_backbone
from sfda_lightning.data.provenance import Provenance, SampleRecord
from sfda_lightning.deploy.loading import check_checkpoint_resumes_model
from sfda_lightning.finetune import FineTuner
from tests.finetune.helpers import fit_fine_tuner, save_timm_model

ONE_STEP = {"limit_train_batches": 1, "limit_val_batches": 0}


class HubHandler(BaseHTTPRequestHandler):
    """Serves ``lab/NAME`` from the directory NAME, and ``STATUS/CODE`` as that error."""

    def do_HEAD(self):
        owner, name, *_, filename = self.path.split("?")[0].strip("/").split("/")
        path = Path(name, filename)
        content = path.read_bytes() if path.is_file() else b""
        status = int(owner) if owner.isdigit() else 200 if content else 404
        self.send_response(status)
        self.send_header("X-Error-Code", name if owner.isdigit() else "EntryNotFound")
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture(autouse=True)
def _serve_hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # the client's retries
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield
        server.shutdown()


def test_timm_repository_without_prefix():
    save_timm_model("encoder", "test_vit", depth=1)
    backbone = load_backbone("lab/encoder", 32)
    assert isinstance(backbone, TimmBackbone)
    assert backbone.to_config() == load_backbone("hf-hub:lab/encoder", 32).to_config()


@pytest.mark.parametrize("prefix", ["", "hf-hub:"])
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("401/GatedRepo", "gated.*hf auth login"),
        ("403/GatedRepo", "gated.*hf auth login"),
        ("401/RepoNotFound", "does not exist.*private"),
        ("429/Limit", "rate limit"),
        ("503/Unavailable", "HTTP 503"),
        ("runs/absent/model", "neither an existing directory"),
    ],
)
def test_download_error_names_reason(prefix, name, reason):
    with pytest.raises(OSError, match=reason) as raised:
        load_backbone(prefix + name)
    assert "connection" not in str(raised.value)


@pytest.mark.parametrize("prefix", ["", "hf-hub:"])
def test_provenance_is_read_from_repository(prefix):
    save_timm_model("encoder", "test_vit", depth=1)
    assert load_backbone(f"{prefix}lab/encoder", 32).provenance == Provenance()
    recorded = Provenance((SampleRecord(("0" * 32,), {"name": "image"}),))
    for name, stored in [("listed", recorded.to_dict()), ("withheld", None)]:
        shutil.copytree("encoder", name)
        manifest = {"files": ["model.safetensors"], "provenance": stored}
        Path(name, "sfda.json").write_text(json.dumps(manifest))
    assert load_backbone(f"{prefix}lab/listed", 32).provenance == recorded
    assert not load_backbone(f"{prefix}lab/withheld", 32).provenance.is_complete


def test_resume_keeps_stored_library(image_directory):
    name = save_timm_model("encoder", "test_vit", depth=1)
    architecture = load_transformers_backbone(name.removeprefix("local-dir:"), 160).to_config()
    options = {"image_size": None, "learning_rate": 1e-4, "trainer_settings": ONE_STEP}
    _, trainer = fit_fine_tuner(name, image_directory, _architecture=architecture, **options)
    trainer.save_checkpoint("run.ckpt")
    check_checkpoint_resumes_model(Path("run.ckpt"), FineTuner(name, 3))
    module, trainer = fit_fine_tuner(name, image_directory, 2, "run.ckpt", **options)
    assert (module.backbone.to_config()["library"], trainer.global_step) == ("transformers", 2)

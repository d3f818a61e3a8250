import gc
import json
import multiprocessing
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance

ROOT = Path(__file__).parent.parent
PROCESS_TIMEOUT = 400
PRELOADED_MODULES = ["lightning.pytorch", "pytest", "timm", "torch._dynamo"]


def make_blobs(counts, width, separation=1.0, seed=0, dtype=torch.float64):
    """Return correlated Gaussian classes whose means lie about `separation` × √2 apart."""
    generator = torch.Generator().manual_seed(seed)
    target = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))

    def sample_normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    centers = sample_normal(len(counts), width) * separation / width**0.5
    mixing = torch.eye(width) + 0.4 * sample_normal(width, width) / width**0.5
    features = (sample_normal(len(target), width) + centers[target]) @ mixing
    return features.to(dtype), target


def make_tinted_image(label, seed, size=(40, 32)):
    """Return a noise image whose mean color depends on `label`."""
    rng = np.random.default_rng([label, seed])
    tint = rng.normal(0, 14, 3) + 30 * np.eye(3)[label % 3]
    pixels = rng.normal(110, 25, (size[1], size[0], 3)) + tint
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_class_directories(
    root, samples_per_class=20, classes=("ant", "bee", "cat"), first_seed=0
):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for seed in range(first_seed, first_seed + samples_per_class):
            make_tinted_image(label, seed).save(root / name / f"{seed:03}.png")
    return root


def run_python(*arguments, check=True):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=PROCESS_TIMEOUT,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_in_processes(function, *arguments, process_count=2):
    """Call `function(rank, *arguments)` in each new process, and return their joint output.

    They are forked from a server that imports the libraries once, which saves seconds for each.
    Use `run_python` to test a cold start.
    """
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    log_path = Path("processes.log").absolute()
    log_path.write_text("")
    context = torch.multiprocessing.start_processes(
        _run_rank,
        (function, arguments, dict(os.environ), log_path),
        nprocs=process_count,
        join=False,
        start_method="forkserver",
    )
    deadline = time.monotonic() + PROCESS_TIMEOUT
    try:
        while not context.join(timeout=1):
            assert time.monotonic() < deadline, f"No exit within {PROCESS_TIMEOUT} seconds."
    finally:
        for process in context.processes:
            process.kill()
        print(log_path.read_text())  # pytest shows it on failure
    return log_path.read_text()


def _run_rank(rank, function, arguments, environment, log_path):
    # The process has inherited the server's environment, start method and standard streams.
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    with log_path.open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    gc.freeze()  # each full collection would otherwise traverse, and copy, the libraries
    function(rank, *arguments)


def read_wandb_run(run_directory):
    """Return the history rows and the summary that an offline run wrote."""
    from wandb.proto.wandb_internal_pb2 import Record

    history, summary = [], {}
    for message in _read_leveldb_records(next(run_directory.glob("*.wandb"))):
        record = Record.FromString(message)
        if record.history.item:
            history.append(_decode_wandb_items(record.history.item))
        summary |= _decode_wandb_items(record.summary.update)
    return history, summary


def _decode_wandb_items(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def _read_leveldb_records(path):
    """Yield the records of a LevelDB log that starts with W&B's 7-byte file header."""
    content = path.read_bytes()
    block_size, header_size = 32768, 7
    message = b""
    offset = 7
    while offset + header_size <= len(content):
        remaining_bytes = block_size - offset % block_size
        if remaining_bytes < header_size:
            offset += remaining_bytes
            continue
        length, record_type = struct.unpack_from("<HB", content, offset + 4)
        offset += header_size
        message += content[offset : offset + length]
        offset += length
        if record_type in (1, 4):  # FULL or LAST
            yield message
            message = b""


def make_textured_image(seed, size=64):
    """Return an image with multi-scale texture that is unique to `seed`."""
    rng = np.random.default_rng(seed)
    layers = [
        Image.fromarray(rng.integers(0, 256, (side, side, 3), dtype=np.uint8))
        for side in (3, 6, 14)
    ]
    pixels = np.mean([layer.resize((size, size), Image.Resampling.BICUBIC) for layer in layers], 0)
    return Image.fromarray((2 * pixels - 128).clip(0, 255).astype(np.uint8))


def augment_image(image, seed):
    """Randomly flip, rotate, crop and brighten a square image, like offline augmentation."""
    rng = np.random.default_rng([1, seed])
    image = image.transpose(Image.Transpose(rng.integers(7)))
    image = image.rotate(rng.uniform(-5, 5), Image.Resampling.BILINEAR)
    left, top = rng.uniform(0, 0.08, 2) * image.width
    image = image.crop((left, top, left + 0.92 * image.width, top + 0.92 * image.width))
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.85, 1.1))


class MergeOnEvalLinear(torch.nn.Linear):
    """Like a LoRA layer, merges `delta` into `weight` while in evaluation mode."""

    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.delta = torch.nn.Parameter(0.1 * torch.randn(out_features, in_features))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.merged else inputs @ self.delta.T)

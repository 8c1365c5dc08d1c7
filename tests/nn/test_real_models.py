"""The examples, and the contract on their models' features.

These download three models (530 MB), so they run only with EIGENSPAN_REAL_MODELS=1.
"""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import eigenspan

from ..libraries import to_numpy
from ..reference import assert_exact

if os.environ.get("EIGENSPAN_REAL_MODELS") != "1":
    pytest.skip("set EIGENSPAN_REAL_MODELS=1 to download real models", allow_module_level=True)
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module(name)


def minilm():
    """Two columns are constant, with a deviation of 1e-33. A third, of 5e-9, is real."""
    texts = example("docstrings").first_paragraphs(600)
    return torch.cat(list(example("compress_embeddings").embed(texts, "cpu"))), 382


def dinov2():
    """LayerNorm's output has one null direction."""
    patches = example("colour_patches")
    images = [patches.read_image(patches.load_sample_images().filenames[0])]
    return patches.compute_patch_tokens(images, "cpu")[0], 383


@torch.no_grad()
def gpt2():
    """The first token of each text is huge in a few dimensions."""
    name = example("layer_moments").MODEL
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    inputs = tokenizer(
        example("docstrings").first_paragraphs(128), padding=True, return_tensors="pt"
    )
    outputs = transformers.AutoModel.from_pretrained(name)(**inputs, output_hidden_states=True)
    return outputs.hidden_states[3][inputs.attention_mask > 0], 768


@pytest.fixture(scope="module", params=[minilm, dinov2, gpt2])
def features(request):
    """The rows, and how many of their directions are real."""
    return request.param()


@pytest.mark.backends("torch", "torch-as-gpu", "torch-cuda")
@pytest.mark.parametrize("k", [32, None])
def test_features_meet_the_contract(backend, features, k):
    x, rank = backend.array(features[0].numpy()), features[1]
    for rows in (x.split(100), x):
        module = eigenspan.nn.PCA(k, whiten=True).fit(rows)
        assert_exact(module.to_estimator(), x, rank=rank)
        variances = to_numpy(module(x).double().var(dim=0))
        np.testing.assert_allclose(variances, np.arange(len(variances)) < rank, rtol=1e-3)
    torch.testing.assert_close(
        eigenspan.nn.pca(x, k).variances, module.explained_variance_, rtol=1e-4, atol=0
    )


@pytest.fixture
def run(tmp_path):
    """Runs an example as a user would, and returns what it printed and the picture's pixels."""

    def script(name):
        command = [sys.executable, EXAMPLES / f"{name}.py"]
        printed = subprocess.check_output(command, cwd=tmp_path, text=True)
        return printed, importlib.import_module("matplotlib.image").imread(tmp_path / f"{name}.png")

    return script


def test_compress_embeddings(run):
    rows = run("compress_embeddings")[0].splitlines()[2:5]
    uncentered, centered, whitened = (float(row.split()[4]) for row in rows)  # At 128 components.
    assert uncentered > centered > whitened > 0.5 and uncentered > 0.85


def test_color_patches(run):
    """In the third column, the flower is colored and the leaves are masked."""
    picture = run("colour_patches")[1][..., :3]
    flower, leaves = picture[300:360, 720:780], picture[260:300, 610:650]
    assert flower.max(axis=2).min() > 0.05 and not leaves.any()


def test_layer_moments(run):
    _, masked, later, error = map(float, re.findall(r"([\d.]+)%", run("layer_moments")[0]))
    assert masked > 95 and later < 20 and error > 100

"""Collects the moments of a language model's layer through a forward hook.

Which tokens count decides the result. Padding is no data, and GPT-2's first token is so much
larger than the others that it takes over the first component. A mask leaves both out.

Needs transformers and matplotlib, and downloads distilgpt2 (350 MB) on its first run.
"""

import argparse
import random

import matplotlib.pyplot as plt
import torch
from docstrings import first_paragraphs
from transformers import AutoModel, AutoTokenizer

from eigenspan import Moments, nn

MODEL = "distilbert/distilgpt2"
LAYER, COMPONENTS = 2, 32


@torch.no_grad()
def collect_moments(texts, device):
    """The moments of the layer's output, for three choices of tokens."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModel.from_pretrained(MODEL).to(device)
    padded, real, later = Moments(), Moments(), Moments()

    def hook(module, arguments, output):
        hidden = output[0] if isinstance(output, tuple) else output  # (texts, tokens, 768)
        padded.update(hidden)
        real.update(hidden, inputs.attention_mask)
        later.update(hidden[:, 1:], inputs.attention_mask[:, 1:])

    with model.h[LAYER].register_forward_hook(hook):
        for start in range(0, len(texts), 16):
            inputs = tokenizer(texts[start : start + 16], padding=True, return_tensors="pt")
            model(**inputs.to(device))
    return {"with padding": padded, "masked": real, "masked, no first token": later}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="layer_moments.png")
    output = parser.parse_args().output
    texts = first_paragraphs(256)
    random.Random(0).shuffle(texts)  # As a DataLoader would, so that batches need padding.
    collected = collect_moments(texts, "cuda" if torch.cuda.is_available() else "cpu")

    _, axes = plt.subplots(figsize=(5.5, 3.5), layout="constrained")
    variances = {}
    for label, moments in collected.items():
        pca = nn.PCA(COMPONENTS).fit(moments)
        fraction = pca.explained_variance_ratio_[0]
        print(f"{label:<24}{moments.count:>7,} tokens; PC1 explains {fraction:.1%}")
        variances[label] = pca.explained_variance_.cpu()
        axes.semilogy(range(1, COMPONENTS + 1), variances[label].numpy(), marker=".", label=label)
    error = (variances["with padding"] / variances["masked"] - 1).abs().max()
    print(f"Counting the padding puts the first {COMPONENTS} variances up to {error:.0%} off.")
    axes.set(xlabel="component", ylabel="variance")
    axes.legend()
    plt.savefig(output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    main()

"""Shrinks sentence embeddings for retrieval, and measures how many neighbors survive.

Needs transformers and matplotlib, and downloads all-MiniLM-L6-v2 (90 MB) on its first run.
The texts are the docstrings of NumPy, SciPy and scikit-learn.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from docstrings import first_paragraphs
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from eigenspan import Moments, nn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = (16, 32, 64, 128, 256)
CHOICES = {"center=False": {"center": False}, "centered": {}, "whitened": {"whiten": True}}


@torch.no_grad()
def embed(texts, device):
    """Yields batches of unit vectors: each text's mean token, as the model was trained."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL).to(device)
    for start in range(0, len(texts), 64):
        inputs = tokenizer(
            texts[start : start + 64], padding=True, truncation=True, return_tensors="pt"
        )
        tokens = model(**inputs.to(device)).last_hidden_state
        yield normalize((tokens * inputs.attention_mask[..., None]).sum(dim=1))


def find_neighbors(queries, documents):
    """Each query's ten nearest documents by cosine."""
    return (normalize(queries) @ normalize(documents).T).topk(10).indices


def compute_recall(actual, expected):
    return (actual[:, :, None] == expected[:, None, :]).any(dim=2).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="compress_embeddings.png")
    output = parser.parse_args().output
    device = "cuda" if torch.cuda.is_available() else "cpu"

    texts = first_paragraphs(3000)
    queries = torch.cat(list(embed(texts[::10], device)))  # The fit never sees these.
    del texts[::10]
    moments, batches = Moments(), []
    for batch in embed(texts, device):
        moments.update(batch)  # One pass serves every size and option below.
        batches.append(batch)  # Kept only to measure the recall.
    documents = torch.cat(batches)
    expected = find_neighbors(queries, documents)

    print(f"Recall@10 of {len(queries)} queries in {len(documents)} texts, against all 384 columns")
    print(f"{'components':<14}", *(f"{size:>5}" for size in SIZES))
    _, axes = plt.subplots(figsize=(5.5, 3.5), layout="constrained")
    for label, options in CHOICES.items():
        layers = (nn.PCA(size, **options).fit(moments) for size in SIZES)
        results = (find_neighbors(pca(queries), pca(documents)) for pca in layers)
        recalls = [compute_recall(actual, expected) for actual in results]
        print(f"{label:<14}", *(f"{value:5.2f}" for value in recalls))
        axes.plot(SIZES, recalls, marker="o", label=label)
    axes.set_xscale("log", base=2)
    axes.set_xticks(SIZES, map(str, SIZES))
    axes.set(xlabel="components, of 384", ylabel="recall@10", ylim=(0, 1.02))
    axes.legend(loc="lower right")
    plt.savefig(output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    main()

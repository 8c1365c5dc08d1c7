"""Colors the patch tokens of DINOv2 by their first three principal components.

A first PCA separates the foreground from the background. A second one, on the foreground alone,
colors the parts of the object.

Needs transformers, Pillow and matplotlib, and downloads dinov2-small (90 MB) on its first run.
Without arguments it uses scikit-learn's two sample photographs.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images
from transformers import AutoModel

from eigenspan import nn

MODEL = "facebook/dinov2-small"
PATCH, ROWS, COLUMNS = 14, 32, 48
# The model was trained on pixels standardized by ImageNet's statistics.
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def read_image(path):
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    return np.asarray(ImageOps.fit(upright, (COLUMNS * PATCH, ROWS * PATCH)))


@torch.no_grad()
def compute_patch_tokens(images, device):
    """(images, patches, 384), without the class token."""
    pixels = torch.tensor((np.stack(images) / 255 - MEAN) / DEVIATION, dtype=torch.float32)
    model = AutoModel.from_pretrained(MODEL).to(device)
    return model(pixels.permute(0, 3, 1, 2).to(device)).last_hidden_state[:, 1:]


def find_foreground(tokens):
    """(images, patches): far along the first component, on the side opposite the border."""
    scores = nn.pca(tokens, 1).scores[..., 0]
    is_border = torch.ones(ROWS, COLUMNS, dtype=torch.bool, device=tokens.device)
    is_border[1:-1, 1:-1] = False
    signs = -scores[:, is_border.flatten()].mean(dim=1, keepdim=True).sign()
    return signs * scores > 0.5 * scores.std(dim=1, keepdim=True)


def compute_colors(tokens, mask=None):
    """One PCA for each image. nn.PCA(3).fit(tokens) would give them all the same colors."""
    result = nn.pca(tokens, 3, mask=mask)
    colors = torch.sigmoid(1.5 * result.scores / result.variances[:, None].sqrt())
    colors = colors if mask is None else colors * mask[..., None]
    return colors.reshape(-1, ROWS, COLUMNS, 3).cpu().numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", default=load_sample_images().filenames)
    parser.add_argument("--output", default="colour_patches.png")
    options = parser.parse_args()
    images = [read_image(path) for path in options.images]
    tokens = compute_patch_tokens(images, "cuda" if torch.cuda.is_available() else "cpu")

    columns = {
        "image": images,
        "all patches": compute_colors(tokens),
        "foreground": compute_colors(tokens, find_foreground(tokens)),
    }
    size = (9, 2.05 * len(images) + 0.3)
    _, axes = plt.subplots(len(images), 3, figsize=size, layout="constrained", squeeze=False)
    for column, (title, pictures) in zip(axes.T, columns.items(), strict=True):
        column[0].set_title(title)
        for ax, picture in zip(column, pictures, strict=True):
            ax.imshow(picture)
            ax.axis("off")
    plt.savefig(options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()

"""Trains a small network on scikit-learn's digits with no normalization, BatchNorm and Whitening.

The digits are bundled with scikit-learn (UCI; Alpaydin and Kaynak, 1998).
"""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from eigenspan import nn

HIDDEN_FEATURES, BATCH_SIZE, EPOCH_COUNT = 32, 128, 10


def train_network(create_normalization, epoch_count=EPOCH_COUNT):
    """Return the test accuracy after each epoch."""
    X, y = load_digits(return_X_y=True)
    parts = train_test_split(X.astype("float32") / 16, y, test_size=517, random_state=0)
    train_pixels, test_pixels, train_labels, test_labels = map(torch.from_numpy, parts)

    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Linear(64, HIDDEN_FEATURES),
        create_normalization(HIDDEN_FEATURES, momentum=0.5),
        torch.nn.ReLU(),
        torch.nn.Linear(HIDDEN_FEATURES, 10),
    )
    optimizer = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.9)
    accuracies = []
    for _ in range(epoch_count):
        network.train()
        for batch in torch.randperm(len(train_labels)).split(BATCH_SIZE):
            logits = network(train_pixels[batch])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, train_labels[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            predictions = network.eval()(test_pixels).argmax(dim=1)
        accuracies.append((predictions == test_labels).double().mean().item())
    return accuracies


def main():
    print("Test accuracy after each epoch")
    for layer in (torch.nn.Identity, torch.nn.BatchNorm1d, nn.Whitening):
        print(f"{layer.__name__:<12}", *(f"{each:6.1%}" for each in train_network(layer)))


if __name__ == "__main__":
    main()

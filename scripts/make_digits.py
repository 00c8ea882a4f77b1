"""Write the demo's predictions: small networks on scikit-learn's digits, under rising noise.

    python scripts/make_digits.py [FILE]

The images and labels are the UCI "Optical Recognition of Handwritten Digits" data, by E. Alpaydin
and C. Kaynak (CC BY 4.0), as scikit-learn ships them.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

BUNDLED = Path(__file__).parents[1] / "src" / "calsweep" / "digits.parquet"
NOISE_LEVELS = (0.0, 0.1, 0.2, 0.3, 0.4)  # standard deviations, on pixels from 0 to 1
TRAIN, VALIDATE = 400, 500  # images; the other 897 are the test set


class Recipe(NamedTuple):
    hidden: int
    steps: int
    smoothing: float


RECIPES = {
    "brief": Recipe(hidden=32, steps=25, smoothing=0.0),
    "overfit": Recipe(hidden=256, steps=1500, smoothing=0.0),
    "smoothed": Recipe(hidden=128, steps=300, smoothing=0.2),
}


def train(recipe: Recipe, images: Tensor, labels: Tensor) -> nn.Module:
    network = nn.Sequential(nn.Linear(64, recipe.hidden), nn.ReLU(), nn.Linear(recipe.hidden, 10))
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in range(recipe.steps):
        optimiser.zero_grad()
        nn.functional.cross_entropy(
            network(images), labels, label_smoothing=recipe.smoothing
        ).backward()
        optimiser.step()
    return network.requires_grad_(False)


def predictions() -> pa.Table:
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    trained, validated, tested = torch.randperm(len(images)).tensor_split([TRAIN, TRAIN + VALIDATE])
    views = [("val", 0.0, validated), *(("test", noise, tested) for noise in NOISE_LEVELS)]
    static = torch.randn_like(images)

    parts = []
    for name, recipe in RECIPES.items():
        network = train(recipe, images[trained], labels[trained])
        for split, noise, chosen in views:
            logits = network((images[chosen] + noise * static[chosen]).clamp(0, 1))
            columns = {
                "model": [name] * len(chosen),
                "split": [split] * len(chosen),
                "noise": [noise] * len(chosen),
                "image": chosen.int().numpy(),
                "label": labels[chosen].int().numpy(),
                "logits": pa.FixedSizeListArray.from_arrays(logits.numpy().ravel(), 10),
            }
            parts.append(pa.table(columns))
    return pa.concat_tables(parts)


if __name__ == "__main__":
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else BUNDLED
    keys = ["model", "split", "noise", "label"]
    pq.write_table(predictions(), path, compression="zstd", use_dictionary=keys)
    print(f"{path}: {path.stat().st_size:,} bytes")

"""From text to a language model's calibration by position. It downloads distilgpt2.

python examples/language_model.py FILE...
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import calsweep

MODEL, TOKENS, BATCH = "distilbert/distilgpt2", 32, 16


def predictions(texts: list[str]) -> Iterator[tuple[Tensor, Tensor]]:
    """Logits [batch, seq, vocab], and each position's next token, or -100 if there is none."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    for start in range(0, len(texts), BATCH):
        options = {"padding": True, "truncation": True, "max_length": TOKENS + 1}
        tokens = tokenizer(texts[start : start + BATCH], return_tensors="pt", **options)
        ids, mask = tokens.input_ids, tokens.attention_mask
        with torch.no_grad():
            logits = model(ids[:, :-1], attention_mask=mask[:, :-1]).logits
        yield logits, ids[:, 1:].masked_fill(mask[:, 1:] == 0, -100)


def paragraphs(files: list[str]) -> list[str]:
    parts = (part for file in files for part in Path(file).read_text("utf-8").split("\n\n"))
    return [" ".join(words) for part in parts if len(words := part.split()) > 1]


if __name__ == "__main__":
    meter = calsweep.Accumulator(["slices=position"])
    for logits, labels in predictions(paragraphs(sys.argv[1:])):
        meter.update(logits, labels)
    results = meter.compute()
    print(results)
    gaps = results.metrics.filter(metric="gap", calibrator="none", slice_by="position")
    with pl.Config(tbl_rows=TOKENS):
        print(gaps.select(pl.col("slice").alias("position"), "n", "value", "ci_low", "ci_high"))

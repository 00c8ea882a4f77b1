"""distilgpt2's figures from its 20 likeliest tokens, beside those from its whole vocabulary.

    python -m simulations.top_tokens [--pages 99]

It reads that many pages of this manual. The tokens go through a JSON Lines file, as an API's would.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path

import polars as pl
import torch
from transformers import AutoTokenizer

import calsweep
from common import language_model
from common.report import Aims, markdown, read_sizes

ROOT = Path(__file__).parents[2]
LISTED, PLAIN, METRICS = 20, "calibrators=none", ("accuracy", "confidence", "ece", "nll")


def spelled_tokens() -> list[str]:
    """A part of a character has no text, so it keeps the tokeniser's name."""
    tokenizer = AutoTokenizer.from_pretrained(language_model.MODEL)
    texts = (tokenizer.decode([number]) for number in range(len(tokenizer)))
    return [
        f"bytes:{tokenizer.convert_ids_to_tokens(number)}" if "\ufffd" in text else text
        for number, text in enumerate(texts)
    ]


def main() -> int:
    pages, aims = read_sizes(__doc__, pages=99).pages, Aims()
    warnings.simplefilter("ignore")
    texts = language_model.paragraphs(list(map(str, sorted(ROOT.glob("docs/*.md"))[:pages])))
    tokens, lines = spelled_tokens(), []
    whole = calsweep.Accumulator([PLAIN])
    misread = calsweep.Accumulator([PLAIN, "data.logits=logits"])  # or it would be refused
    for logits, labels in language_model.predictions(texts):
        logits, labels = logits[labels >= 0], labels[labels >= 0]
        whole.update(logits, labels)
        logprobs, numbers = logits.double().log_softmax(1).topk(LISTED)
        rows, places = torch.nonzero(numbers == labels[:, None], as_tuple=True)
        misread.update(logprobs[rows], places)
        for label, *top in zip(labels.tolist(), numbers.tolist(), logprobs.tolist(), strict=True):
            entries = [{"token": tokens[n], "logprob": v} for n, v in zip(*top, strict=True)]
            lines.append(json.dumps({"label": tokens[label], "top": entries}) + "\n")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "top.jsonl").write_text("".join(lines))
        listed = calsweep.run(
            f"{folder}/top.jsonl", f"{folder}/o", [PLAIN, "data.top_logprobs=top"]
        )
    ways = {
        "the whole vocabulary": whole.compute(),
        "`data.top_logprobs`": listed,
        "the top 20 as `logits`, where the label is among them": misread.compute(),
    }
    table = [
        {"read as": name, "rows": f"{results.metrics['n'][0]:,}"}
        | dict(results.metrics.filter(pl.col("metric").is_in(METRICS))["metric", "value"].rows())
        for name, results in ways.items()
    ]
    print(markdown(pl.DataFrame(table), 6), *listed.jobs["warnings"][0], sep="\n")
    for metric in "accuracy", "ece":
        aims.at_most(f"{metric}, off by", abs(table[0][metric] - table[1][metric]), 1e-6)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())

"""Token-level calibration in Hugging Face's Trainer, which then keeps no logits."""

import torch
from transformers import EvalPrediction, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import calsweep

meter = calsweep.Accumulator()


def compute_metrics(batch: EvalPrediction, compute_result: bool) -> dict[str, float]:
    # The logits at one position are about the next token.
    meter.update(batch.predictions[:, :-1], batch.label_ids[:, 1:])
    if not compute_result:
        return {}
    figures = meter.compute(sync=False).to_dict()  # Trainer has gathered every rank's batches
    meter.reset()
    return figures


torch.manual_seed(0)
walks = torch.randint(3, (400, 16)).cumsum(1)  # each token is the last one plus 0, 1 or 2
texts = [{"input_ids": walk, "labels": walk} for walk in walks]
sizes = {"vocab_size": 40, "n_embd": 32, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
arguments = TrainingArguments(
    "checkpoints", learning_rate=0.01, batch_eval_metrics=True, disable_tqdm=True
)
trainer = Trainer(
    model,
    arguments,
    train_dataset=texts[:300],
    eval_dataset=texts[300:],
    compute_metrics=compute_metrics,
)
trainer.train()
trainer.evaluate()

"""Inspect's .eval and .json logs, through its own reader: one row for each sample and epoch."""

import collections
import contextlib
import itertools
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from inspect_ai.log import EvalLog, EvalSample, read_eval_log
from inspect_ai.scorer import Score

from calsweep.core.errors import InputError, counted, listing, reason_of
from calsweep.harness.importers import runs
from calsweep.harness.importers.runs import Imported, Run, Settings, UnusableError
from calsweep.io.read.cells import value_at
from calsweep.io.storage.table_file import Output

# A task's metadata may hold settings, and a score's may hold several rows, such as one a turn.
SETTINGS_KEY, ROWS_KEY = "calsweep", "calsweep_rows"

_GRADES = {"C": 1, "P": 0.5, "I": 0, "N": 0, "yes": 1, "no": 0, "true": 1, "false": 0}
_TYPES: dict[str, Any] = {
    "question": pl.String,
    "epoch": pl.Int64,
    "correct": pl.Float64,
    "abstained": pl.Boolean,
    "unanswered": pl.Boolean,
    "confidence": pl.Float64,
    "actions": pl.List(pl.String),
    "tokens": pl.Int64,
    "seconds": pl.Float64,
}
# A sample's own metadata must not pass for one of these.
_RESERVED = {*_TYPES, "model", "task", "split", "label", "logits", "probs", "condition"}
_LETTERS = r"\w(, \w)*"  # of the choices that were picked
_LONGEST_KEPT = 200  # characters of a value in the metadata


class Choices(NamedTuple):
    """The options --score, --confidence and --scale."""

    score: str | None
    confidence: str | None
    scale: tuple[float, float] | None


def import_inspect(
    source: str, out: Output, task: str | None, is_checked: bool, choices: Choices
) -> Imported:
    if choices.scale and not -math.inf < choices.scale[0] < choices.scale[1] < math.inf:
        raise InputError("--scale must be LOW HIGH, with LOW below HIGH.")
    logs = runs.find_logs(source, _is_log, "Inspect")

    def read(log: Path) -> Run:
        return _read_run(log, task, choices, is_alone=len(logs) == 1)

    return runs.import_runs(logs, read, _suggest, out, is_checked)


def _is_log(path: Path) -> bool:
    is_index = path.name in ("logs.json", "listing.json", "eval-set.json")
    return path.suffix in (".eval", ".json") and not is_index


def _read_run(path: Path, task: str | None, choices: Choices, is_alone: bool) -> Run:
    try:
        log = read_eval_log(str(path.resolve()), exclude_fields={"events", "store", "attachments"})
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # its reader raises whatever its libraries do
        reason = reason_of(error, path.name)
        raise UnusableError(f"Inspect cannot read it ({reason}).") from None
    runs.require_task(log.eval.task, task)
    notes = []
    if log.status != "success":
        if not is_alone:
            raise UnusableError(f"its status is {log.status}. Import it by itself for what it has.")
        notes.append(f"its status is {log.status}.")
    scorer, key = _choose_score(log, choices.score, path, notes)
    rows, graded = [], collections.defaultdict(list)
    for sample in log.samples or []:
        score = (sample.scores or {}).get(scorer)
        where = f"{path}, sample {sample.id!r}"
        value = _grade(score, key, where) if score else None
        if score and value is not None:
            row = _row(sample, value, _confidence(sample, score, choices, where))
            row["abstained"] = _value(score, key) == "N" and not _failed_to_answer(sample, score)
            rows += [row | extra for extra in (score.metadata or {}).get(ROWS_KEY) or [{}]]
            graded[sample.id].append(value)
        else:
            rows.append(_described(sample) | _unanswered(sample.id, sample.epoch))
    if not graded:
        raise UnusableError(f"no sample has the score {scorer!r}.")
    rows += _never_run(log)
    if lost := sum(bool(row.get("unanswered")) for row in rows):
        notes.append(f"a run will count as unanswered {counted(lost, 'sample')} with no score.")
    frame = _as_frame(rows)
    if choices.confidence is not None and frame["confidence"].is_null().all():
        raise InputError(f"{path}: no sample has {choices.confidence!r}. Check --confidence.")
    accuracy = sum(sum(grades) / len(grades) for grades in graded.values()) / len(graded)
    spec, published = log.eval, _published(log, scorer, key)
    run = Run(path, spec.model, spec.task, spec.created, frame, accuracy, published, notes=notes)
    asked = (spec.metadata or {}).get(SETTINGS_KEY)
    run.settings = asked if isinstance(asked, dict) else {}
    run.counted_on = " of those with a score" if lost else ""
    return run


def _failed_to_answer(sample: EvalSample, score: Score) -> bool:
    """Whether an N is for an empty or malformed reply. Older scorers state no reason."""
    if reason := getattr(score, "reason", None):
        return bool(reason != "refusal")
    has_acted = any(getattr(message, "tool_calls", None) for message in sample.messages)
    is_unmatched = (score.explanation or "").startswith("Scoring pattern not matched")
    return is_unmatched or not (sample.output.completion.strip() or has_acted)


def _choose_score(
    log: EvalLog, wanted: str | None, path: Path, notes: list[str]
) -> tuple[str, str | None]:
    """A scorer, and the key of its value if that is a dictionary."""
    scorers: dict[str, tuple[str, str | None]] = {}
    for sample in log.samples or []:
        for name, score in (sample.scores or {}).items():
            keys = score.value if isinstance(score.value, dict) else [None]
            scorers |= {name if key is None else f"{name}.{key}": (name, key) for key in keys}
    if not scorers:
        raise UnusableError("it has no scored samples.")
    if wanted is None:
        wanted = min(scorers, key=lambda name: _published(log, *scorers[name]) is None)
        if len(scorers) > 1:
            notes.append(f"took the score {wanted!r} of {listing(scorers)}. Choose with --score.")
    for name, (scorer, key) in scorers.items():
        if wanted in (name, key):
            return scorer, key
    raise InputError(f"{path}: there is no score {wanted!r}. The scores are {listing(scorers)}.")


def _published(log: EvalLog, scorer: str, key: str | None) -> float | None:
    """The log's own accuracy, if it is a mean over epochs and so comparable with the rows."""
    reducers = log.eval.config.epochs_reducer or ["mean"]
    for score in log.results.scores if log.results else []:
        is_mean = (score.reducer or reducers[0]) == "mean" or (log.eval.config.epochs or 1) == 1
        metric = score.metrics.get("accuracy") or score.metrics.get("mean")
        if (score.scorer, score.name) == (scorer, key or scorer) and is_mean and metric:
            return None if math.isnan(metric.value) else float(metric.value)
    return None


def _value(score: Score, key: str | None) -> Any:
    return score.value.get(key or "") if isinstance(score.value, dict) else score.value


def _grade(score: Score, key: str | None, where: str) -> float | None:
    value = _value(score, key)
    if isinstance(value, str):
        value = _GRADES.get(value, _GRADES.get(value.lower(), value))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    number = _number(value)
    if number is None:
        complaint = f"the score {value!r} is not C, P, I, N or a number."
        raise InputError(f"{where}: {complaint} See --score.")
    return number


def _number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(value) if math.isfinite(float(value)) else None
    return None


def _row(sample: EvalSample, value: float, confidence: float | None) -> dict[str, Any]:
    calls = (getattr(message, "tool_calls", None) or [] for message in sample.messages)
    used = sample.model_usage.values()
    return _described(sample) | {
        "question": str(sample.id),
        "epoch": sample.epoch,
        "correct": value,
        "confidence": confidence,
        "actions": [call.function for some in calls for call in some],
        "tokens": sum(usage.total_tokens for usage in used) if used else None,
        "seconds": sample.working_time if sample.working_time is not None else sample.total_time,
    }


def _described(sample: EvalSample) -> dict[str, Any]:
    """The short values in a sample's metadata, as columns."""
    return {
        f"metadata_{name}" if name in _RESERVED else name: _storable(entry)
        for name, entry in sample.metadata.items()
        if isinstance(entry, int | float | str) and len(str(entry)) <= _LONGEST_KEPT
    }


def _unanswered(question: int | str, epoch: int) -> dict[str, Any]:
    return {"question": str(question), "epoch": epoch, "abstained": False, "unanswered": True}


def _never_run(log: EvalLog) -> list[dict[str, Any]]:
    """A row for each sample and epoch that a log which ended early did not get to."""
    if log.status == "success":
        return []
    run = {(sample.id, sample.epoch) for sample in log.samples or []}
    epochs = range(1, (log.eval.config.epochs or 1) + 1)
    due = itertools.product(log.eval.dataset.sample_ids or [], epochs)
    return [_unanswered(*sample) for sample in due if sample not in run]


def _storable(value: float | str) -> float | str:
    return str(value) if isinstance(value, int) and abs(value) >= 2**63 else value


def _confidence(sample: EvalSample, score: Score, choices: Choices, where: str) -> float | None:
    key = choices.confidence
    if key is None or key == "logprobs":
        return _chance_of_the_answer(sample, score)
    of_scorers = {name: score.value for name, score in (sample.scores or {}).items()}
    of_value = score.value if isinstance(score.value, dict) else {}
    fields = {"metadata": sample.metadata, "score": of_scorers | (score.metadata or {}) | of_value}
    known = fields["metadata"] | fields["score"] | fields
    stated: Any = known[key] if key in known else value_at(known, *key.split("."))
    if stated is None or (isinstance(stated, float) and math.isnan(stated)):
        return None
    is_percent = isinstance(stated, str) and stated.strip().endswith("%")
    low, high = (0, 100) if is_percent else choices.scale or (0, 1)
    number = _number(stated.strip(" %") if is_percent else stated)
    if number is None or not low <= number <= high:
        raise InputError(
            f"{where}: the confidence {stated!r} is not a number from {low:g} to {high:g}. For "
            "another range, give --scale LOW HIGH."
        )
    return (number - low) / (high - low)


def _chance_of_the_answer(sample: EvalSample, score: Score) -> float | None:
    """The probability of the scorer's answer tokens, or of the whole reply if it names none."""
    logprobs = sample.output.choices[0].logprobs if sample.output.choices else None
    if not (logprobs and logprobs.content):
        return None
    text = "".join(token.token for token in logprobs.content)
    start, stop = 0, len(text)
    if answer := _as_written(sample, score, text).strip():
        parts = answer.split(", ") if re.fullmatch(_LETTERS, answer) else [answer]
        word = r"(?<!\w)({})(?!\w)".format(r"[\s,]*".join(map(re.escape, parts)))
        marked = list(re.finditer(rf"(?i:answer)\W*{word}", text))
        matches = marked or list(re.finditer(word, text)) or list(re.finditer(word, text, re.I))
        if not matches:
            return None
        start, stop = matches[-1].span(1)
    total, at = 0.0, 0
    for token in logprobs.content:
        total += token.logprob if at < stop and at + len(token.token) > start else 0
        at += len(token.token)
    return None if math.isnan(total) else math.exp(min(total, 0))


def _as_written(sample: EvalSample, score: Score, text: str) -> str:
    """The answer as the model wrote it. Inspect rewrites the letters of shuffled choices."""
    if match := re.search(r"\nShuffled answer:\nANSWER: (.*)$", score.explanation or ""):
        return match[1]
    written = re.findall(r"(?i:ANSWER)\s*:\s*([A-Z](?:[ ,]+[A-Z])*)\b", text)
    is_rewritten = re.fullmatch(f"ANSWER: {_LETTERS}", sample.output.completion)
    return written[-1] if is_rewritten and written else score.answer or ""


def _as_frame(rows: list[dict[str, Any]]) -> pl.DataFrame:
    names = dict.fromkeys([*_TYPES, *(name for row in rows for name in row)])
    return pl.DataFrame(
        pl.Series(name, [row.get(name) for row in rows], _TYPES.get(name), strict=False)
        for name in names
    )


def _suggest(rows: pl.DataFrame, warnings: list[str]) -> Settings:
    """Return the settings that the rows need, and settle `confidence` and `unanswered` in place."""
    settings: Settings = {"data.resources": ["tokens", "seconds"]}
    studies = ["repeats"] if rows["epoch"].n_unique() > 1 else []
    if rows["abstained"].any():
        studies.append("abstention")
    if not rows["correct"].is_in([0.0, 1.0]).all():
        settings["data.pass_mark"] = 1
        warnings.append("Some scores are not 0 or 1. Only 1 or more is a success: data.pass_mark.")
    unanswered, is_blank = rows["unanswered"].fill_null(False), rows["confidence"].is_null()
    unstated = is_blank & ~rows["abstained"] & ~unanswered
    if is_blank.all():
        rows.drop_in_place("confidence")
        settings |= {"metrics": ["accuracy"], "calibrators": ["none"]}
    elif count := unstated.sum():
        unanswered |= unstated
        warnings.append(
            f"{counted(int(count), 'row')} of {len(rows):,} had no confidence. Accuracy counts "
            "them, and a gate on calibration takes them at their worst."
        )
    rows.drop_in_place("unanswered")
    if unanswered.any():
        rows.insert_column(rows.get_column_index("abstained") + 1, unanswered.alias("unanswered"))
    if "unparsed" in rows.columns and (count := (rows["unparsed"].cast(pl.String) == "true").sum()):
        rest = " So there is nothing to measure." if count == len(rows) else ""
        warnings.append(f"Replies that could not be parsed: {count:,} of {len(rows):,}.{rest}")
    return settings | ({"studies": studies} if studies else {})

"""The output of lm-evaluation-harness under --log_samples, for multiple-choice tasks."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from calsweep.core.errors import InputError, counted, listing
from calsweep.harness.importers import runs
from calsweep.harness.importers.runs import Imported, Run, UnusableError
from calsweep.io.read.cells import value_at
from calsweep.io.storage.table_file import Output

_NAME = re.compile(r"samples_(?P<task>.+?)(_(?P<when>\d{4}-\d\d-\d\dT[\d.:-]+))?")
_SCORES = "acc", "acc_norm"
_TYPES: dict[str, Any] = {"question": pl.String, "logits": pl.List(pl.Float64), "label": pl.Int64}
_MALFORMED = KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError


class _Question(NamedTuple):
    id: str
    logits: list[float]
    choices: list[str]
    target: Any
    gold: Any  # what the document calls its label
    acc: float | None

    @property
    def top(self) -> int:
        return int(np.argmax(self.logits))

    def as_index(self, value: Any) -> int | None:
        match = re.fullmatch(r"\[?([0-9]{1,9})\]?", str(value))  # AGIEval has a list of one
        return int(match[1]) if match and int(match[1]) < len(self.logits) else None


def _by_text(question: _Question) -> int | None:
    choices, target = question.choices, question.target
    text = str(target[0] if isinstance(target, list) and len(target) == 1 else target).strip()
    return choices.index(text) if text in choices and len(set(choices)) > 1 else None


def _by_score(question: _Question) -> int | None:
    """Infer the label from `acc` where two contexts share one continuation, as in WinoGrande."""
    if len(question.logits) != 2 or question.acc is None or len(set(question.choices)) > 1:
        return None
    return question.top if question.acc else 1 - question.top


# A target is an index or a choice's text, which can look like one. The later ways are last resorts.
_WAYS: list[list[Callable[[_Question], int | None]]] = [
    [lambda question: question.as_index(question.target), _by_text],
    [_by_score],
    [lambda question: None if question.acc is None else question.as_index(question.gold)],
]


def import_lm_eval(
    source: str, out: Output, task: str | None, is_checked: bool, score: str | None = None
) -> Imported:
    if score not in (None, *_SCORES):
        raise InputError(f"For lm-eval, --score is one of {listing(_SCORES)}.")
    logs = runs.find_logs(source, _is_samples, "lm-eval with --log_samples")
    return runs.import_runs(
        logs, lambda log: _read_run(log, task, score), lambda *_: {}, out, is_checked
    )


def _is_samples(path: Path) -> bool:
    return path.suffix == ".jsonl" or (path.suffix == ".json" and path.name.startswith("samples_"))


def _read_run(log: Path, wanted: str | None, score: str | None) -> Run:
    named = _NAME.fullmatch(log.stem)
    when = named and named["when"]
    results = _results_beside(log, when)
    # Up to 0.4.2, a file is named after the model's arguments and then the task.
    scored = value_at(results, "results") or {}
    known = [task for task in scored if f"_{log.stem}".endswith(f"_{task}")]
    task = named["task"] if named else max(known, key=len, default=log.stem)
    runs.require_task(task, wanted)
    delimiter = value_at(results, "configs", task, "target_delimiter")
    delimiter = delimiter if isinstance(delimiter, str) else " "
    questions, score_key, notes = _read_questions(log, score, delimiter)
    labels = _labels(questions)
    pairs = list(zip(questions, labels, strict=True))
    records = [(question.id, question.logits, label) for question, label in pairs]
    rows = pl.DataFrame(records, _TYPES, orient="row")
    if lost := labels.count(None):
        rows = rows.with_columns(unanswered=pl.col("label").is_null())
        count = counted(lost, "question")
        notes.append(f"no choice is the target in {count}, which count as unanswered.")
    accuracy = sum(question.top == label for question, label in pairs) / len(questions)
    published = value_at(results, "results", task, score_key)
    published = published if isinstance(published, int | float) else None
    model = _model_of(results) or log.resolve().parent.name.replace("__", "/")
    return Run(log, model, task, when or "", rows, accuracy, published, notes=notes)


def _results_beside(log: Path, when: str | None) -> Any:
    """Load the run's results file. With `--output_path x/run.json` it is run_<when>.json."""
    named = log.with_name(f"results_{when}.json" if when else "results.json")
    others = sorted(log.parent.glob(f"[!.]*_{when}.json")) if when else []
    for file in named, *others:
        if file.is_file() and not _is_samples(file):
            try:
                return json.loads(file.read_bytes())
            except (ValueError, RecursionError) as error:
                complaint = f"this is not JSON ({error}). Fix it, or move it."
                raise InputError(f"{file}: {complaint}") from None
    return None


def _model_of(results: Any) -> str | None:
    arguments = value_at(results, "config", "model_args")
    match = re.search(r"(?:pretrained|model)=([^,]+)", str(arguments))
    if name := value_at(results, "model_name") or value_at(arguments, "pretrained"):
        return str(name)
    return match[1] if match else None


def _records(log: Path) -> Iterator[tuple[str, Any]]:
    """Each record with its location. Up to 0.4.2 the file is one array, whatever its name."""
    where = str(log)
    try:
        with log.open(encoding="utf-8-sig") as file:
            is_array = file.read(1024).lstrip().startswith("[")
            file.seek(0)
            if is_array:
                yield from ((f"{log}, sample {at}", one) for at, one in enumerate(json.load(file)))
                return
            for number, line in enumerate(file, 1):
                where = f"{log}, line {number}"
                if line.strip():
                    yield where, json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", type(error).__name__)
        raise InputError(f"{where}: this is not JSON ({reason}). It may be cut off.") from None


def _read_questions(
    log: Path, score: str | None, delimiter: str
) -> tuple[list[_Question], str, list[str]]:
    """Return the first filter's questions, the key of their score in the results, and notes."""
    questions: dict[str, _Question] = {}
    first_filter = None
    repeated, notes = 0, []
    for where, record in _records(log):
        if first_filter is None and not value_at(record, "filtered_resps"):
            raise UnusableError("it holds no samples of lm-eval.")
        if score is None:
            score = "acc_norm" if "acc_norm" in record and "acc" not in record else "acc"
            if score == "acc_norm":
                notes.append("it has only acc_norm, so likelihoods are per character.")
        try:
            of_record = str(record.get("filter", "none"))
            if first_filter is None:
                first_filter = of_record
            if of_record != first_filter or str(record["doc_id"]) in questions:
                repeated += 1
            else:
                questions[str(record["doc_id"])] = _question(record, score, delimiter)
        except _MALFORMED as error:
            raise InputError(f"{where}: this is no sample of lm-eval ({error!r}).") from None
    if not questions:
        raise UnusableError("it is empty.")
    if repeated:
        skipped = counted(repeated, "row")
        notes.append(f"skipped {skipped} of further filters, or of documents seen before.")
    return list(questions.values()), f"{score},{first_filter}", notes


def _question(record: dict[str, Any], score: str, delimiter: str) -> _Question:
    responses, arguments = record["filtered_resps"], record["arguments"]
    if len(responses) < 2 or not all(isinstance(response, list) for response in responses):
        raise UnusableError("its task is not multiple choice, so it has no likelihoods of options.")
    if isinstance(arguments, dict):
        arguments = [list(request.values()) for request in arguments.values()]
    count = len(responses) // (2 if "acc_mutual_info" in record else 1)  # the rest lack context
    acc, document = record.get(score), record.get("doc")
    if acc not in (None, 0, 1) or re.fullmatch(r"\[\d+(, \d+)+\]", str(record["target"])):
        raise UnusableError("its questions have more than one right choice.")
    golds = (value_at(document, key) for key in ("gold", "label", "answer"))
    logits = np.array([float(response[0]) for response in responses[:count]])
    continuations = [str(request[1]) for request in arguments[:count]]
    if score == "acc_norm":
        with np.errstate(divide="ignore"):  # an empty choice is never picked
            logits /= [len(text.removeprefix(delimiter)) for text in continuations]
    choices = [text.strip() for text in continuations]
    gold = next((gold for gold in golds if gold is not None), None)
    return _Question(str(record["doc_id"]), logits.tolist(), choices, record["target"], gold, acc)


def _labels(questions: list[_Question]) -> list[int | None]:
    """Labels that reproduce every row's `acc`. The harness counts an unlabelled row as wrong."""

    def holds(labels: tuple[int | None, ...]) -> bool:
        pairs = zip(questions, labels, strict=True)
        return all(question.acc in (None, question.top == label) for question, label in pairs)

    for ways in _WAYS:
        consistent = filter(holds, {tuple(map(way, questions)) for way in ways})
        readings = sorted(consistent, key=lambda labels: labels.count(None))
        if not readings or 2 * readings[0].count(None) > len(questions):
            continue
        if readings[1:] and readings[1].count(None) == readings[0].count(None):
            raise UnusableError("its targets may be indices or texts, and `acc` does not tell.")
        return list(readings[0])
    raise UnusableError("no reading of its targets agrees with the rows' own `acc`.")

"""Every format, and text as people save it, gives what the same rows give in Parquet."""

import bz2
import gzip
import io
import json
import lzma
import random
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import calsweep
from calsweep import InputError
from calsweep.core import machine
from calsweep.io import storage
from calsweep.io.read.formats import FORMATS, suffix_of, text, values
from calsweep.io.read.formats.parsed_file import ParsedFile, type_alike
from calsweep.io.read.uses import ColumnUses
from helpers import as_table, assert_same, overconfident, stated, value, warnings_of

FAST = "bootstrap.resamples=200"
ROWS = 120
_, CORRECT = stated(ROWS).values()
COLUMNS = {
    "question": np.arange(ROWS) // 2,
    "confidence": np.random.default_rng(0).integers(30, 101, ROWS) / 100,
    "correct": CORRECT,
    "the_topic": ["café", "law; tax", 'a "b",\nc'] * (ROWS // 3),
}
SETTINGS = FAST, "data.id=question", "slices=the_topic", "binning.bins=20"


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 175)


@pytest.fixture
def read(run):
    def read(content, *settings, name="preds.csv"):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return run(name, *settings)

    return read


def csv(change=None, **options):
    frame = pd.DataFrame(COLUMNS)
    return frame.assign(**change or {}).to_csv(**{"index": False, **options})


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("preds.csv", content)
    return buffer.getvalue()


def packed(content, codec):
    with pa.CompressedOutputStream(buffer := pa.BufferOutputStream(), codec) as stream:
        stream.write(content)
    return buffer.getvalue().to_pybytes()


def lines(**options):
    return pd.DataFrame(COLUMNS).to_json(orient="records", lines=True, **options)


SAVED = {
    "plain.csv": csv(),
    "tabs.tsv": csv(sep="\t"),
    "bars.txt": csv(sep="|"),
    "bom.csv": csv().encode("utf-8-sig"),
    "utf16.csv": csv(sep="\t").encode("utf-16"),
    "utf16be.csv": csv().encode("utf-16-be"),
    "windows.csv": csv(lineterminator="\r\n").encode("cp1252"),
    "mac.csv": csv(lineterminator="\r"),
    "german.CSV": "sep=;\n" + csv(sep=";", decimal=","),
    "quoted_commas.csv": csv(decimal=","),
    "all_quoted.csv": csv(quoting=1),
    "title.csv": 'Results,,,\n"Run of 3 May, by confidence"\n\n' + csv(),
    "empty_rows.csv": csv().replace("\n30,", "\n\n,,,\n  \n,\n30,") + ",,,\n\n",
    "headers.csv": csv(header=[" Question", "CONFIDENCE ", " Correct ", "The Topic"]),
    "index.csv": csv(index=True),
    "truths.csv": csv({"correct": np.where(CORRECT, ["TRUE", "yes", "1"] * 40, ["No", "0"] * 60)}),
    "percent.csv": csv({"confidence": [f"{each:.0%}" for each in COLUMNS["confidence"]]}),
    "padded.csv": csv({"confidence": [f" {each} " for each in COLUMNS["confidence"]]}),
    "whole_floats.csv": csv({"question": COLUMNS["question"] * 1.0, "correct": CORRECT * 1.0}),
    "unused.csv": csv({"notes": ["NA", '5" disk', "[1, 2"] * 40, "": None}),
    "savetxt.csv": "# " + csv(),
    "r.tsv": csv(sep="\t", index=True, index_label=False),
    "spaces.csv": csv({"correct": np.where(CORRECT, "SURE", "NOT")})
    .replace("SURE", ' "yes"')
    .replace("NOT", ' "no"'),
    "no_last_break.csv": csv().rstrip("\n"),
    "a.csv.gz": gzip.compress(csv().encode()),
    "a.csv.bz2": bz2.compress(csv().encode()),
    "a.csv.xz": lzma.compress(csv().encode()),
    "a.csv.zst": packed(csv().encode(), "zstd"),
    "a.csv.zip": zipped(csv()),
    "a.jsonl": lines(),
    "windows.jsonl": ("\n" + lines(force_ascii=False)).replace("\n", "\r\n").encode("utf-16"),
    "a.ndjson.lz4": packed(lines().replace('"confidence"', '"Confidence"').encode(), "lz4"),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_as_people_save_it(name, read):
    clean = calsweep.evaluate(data=as_table(COLUMNS), overrides=SETTINGS)
    assert_same(read(SAVED[name], *SETTINGS, name=name), clean)


def save_arrow(name, logits, label, new=pa.ipc.new_file, codec=None):
    table = as_table({"note": [{"a": 1}] * len(label), "logits": logits, "label": label})
    with new(name, table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as writer:
        writer.write_table(table, 50)


def save_cells(spell, **options):
    def save(name, logits, label):
        cells = {"logits": list(map(spell, logits)), "label": label}
        pd.DataFrame(cells).to_csv(name, **options)

    return save


def save_columns(name, logits, label):
    columns = {f"Logit {place}": logits[:, place] for place in (2, 0, 1, 3, 4)}
    pl.DataFrame({**columns, "label": label}).write_csv(name)


def save_lines(name, logits, label):
    rows = ({"logits": z, "label": y} for z, y in zip(logits.tolist(), label.tolist(), strict=True))
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def gzipped(save):
    def save_twice(name, logits, label):
        save(name[:-3], logits, label)
        Path(name).write_bytes(gzip.compress(Path(name[:-3]).read_bytes()))

    return save_twice


def save_npz(name, logits, label):
    np.savez(name, logits=logits, label=label, classes=np.arange(5), model={"pickled": 1})


WRITERS = {
    "a.arrow": save_arrow,
    "a.feather": lambda *given: save_arrow(*given, codec="zstd"),
    "a.arrows": lambda *given: save_arrow(*given, new=pa.ipc.new_stream),
    "a.arrow.gz": gzipped(save_arrow),
    "a.npz": save_npz,
    "a.npz.gz": gzipped(save_npz),
    "by_column.npz": lambda name, logits, label: np.savez_compressed(
        name, logits=np.asfortranarray(logits.astype(">f8")), label=label[:, None]
    ),
    "a.jsonl": save_lines,
    "columns.csv": save_columns,
    "python.csv": save_cells(lambda row: row.tolist()),
    "scalars.csv": save_cells(list),
    "numpy.csv": save_cells(lambda row: np.array2string(row, max_line_width=20)),
    "repr.csv": save_cells(repr, sep=";"),
    "torch.csv": save_cells(lambda row: f"tensor({row.tolist()}, device='cuda:0')"),
    "commas.csv": save_cells(lambda row: str(row.tolist()).replace(",", ";").replace(".", ",")),
}


@pytest.mark.parametrize("room", [0, 1 << 20])
@pytest.mark.parametrize("name", WRITERS)
def test_vectors_whether_kept_or_parsed_again(name, room, run, monkeypatch):
    monkeypatch.setattr(machine, "cache_bytes", lambda _: 2 * room)
    logits, label = overconfident(ROWS, dtype=np.float64)
    logits = logits.round(3)
    logits[3, (label[3] + 1) % 5] = -np.inf
    WRITERS[name](name, logits, label)
    settings = ["data.logits=logit_*"] * (name == "columns.csv")
    clean = calsweep.evaluate(logits, label, [FAST])
    assert_same(run(name, FAST, f"memory_gb={'auto' if room else 0}", *settings), clean)


@pytest.mark.parametrize("name", ["late.csv", "late.jsonl"])
def test_names_that_turn_into_text_late(name, read):
    ids = [*range(ROWS - 2), "q1", "q2"]
    columns = COLUMNS | {"question": ids, "model": [1] * (ROWS - 10) + ["big"] * 10}
    frame, settings = pd.DataFrame(columns), (FAST, "data.id=question", "data.by=model")
    content = frame.to_csv() if "csv" in name else frame.to_json(orient="records", lines=True)
    clean = pl.DataFrame(columns, strict=False)
    assert_same(
        read(content, *settings, name=name), calsweep.evaluate(data=clean, overrides=settings)
    )


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["10", "9"], [9, 10]),
        (["0.5", "1"], [0.5, 1]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["3.10", "3.9"], ["3.10", "3.9"]),
        (["1e-05", "0.1"], [1e-5, 0.1]),
        (["007", "7"], ["007", "7"]),
        (["1" * 30, "1" * 29 + "2"], ["1" * 30, "1" * 29 + "2"]),
        (["TRUE", "false"], [False, True]),
        (["None", "low"], ["None", "low"]),
        (["NA", "3"], [3, None]),
    ],
)
def test_names_are_numbers_only_if_nothing_is_lost(names, expected, read):
    results = read(csv({"model": names * (ROWS // 2)}), "sweep=quick", "data.by=model")
    assert results.metrics["model"].unique(maintain_order=True).to_list() == expected


def test_what_was_assumed_is_said(read):
    content = "A title\n" + csv({"the_topic": ["NA", "né", "Né"] * 40}).rstrip()
    said = warnings_of(read(content.encode("cp1252"), *SETTINGS))
    for words in "skipped 1 line above", "Windows-1252", "two values":
        assert words in said


def test_missing_and_bad_predictions_can_be_dropped(read):
    content = "confidence,correct\n0.5,1\nNA,1\n,0\nsure,1\n1,NA\n0.7,0\n"
    results = read(content, "sweep=quick", "data.invalid=drop")
    assert (results.jobs["rows_dropped"].item(), value(results, "confidence")) == (4, 0.6)


def test_percentages_beside_their_scale(read):
    results = read("confidence,correct\n85%,1\n65,0\n", "sweep=quick", "data.scale=[0,100]")
    assert value(results, "confidence") == 0.75


@pytest.mark.parametrize(
    "content",
    [
        'confidence,correct,w\n0.5,1,"3,000"\n0.5,0,1000\n',
        "confidence;correct;w\n0,5;1;3.000,0\n0,5;0;1 000\n",
        "confidence;correct;w\n0,5;1;3,375\n0,5;0;1,125\n",
    ],
)
def test_marks_follow_the_rest_of_the_file(content, read):
    assert value(read(content, "sweep=quick", "data.weight=w"), "accuracy") == 0.75


def test_answers_are_compared_as_text(read):
    content = "confidence,said,label\n1,3,3.0\n1,TRUE,true\n1,unsure,4\n1,2,4\n"
    assert value(read(content, "sweep=quick", "data.prediction=said"), "accuracy") == 0.5


@pytest.mark.parametrize(
    "actions",
    [("['a b', 'c']", "['a b' 'd']"), ('["a,b", "c"]', '["a,b","d"]'), ("[1 2]", "[1, 3]")],
)
def test_a_log_of_runs(actions, read):
    columns = {"task": 1, "correct": "yes", "actions": [*actions, "[]", None], "severity": "None"}
    log = pd.DataFrame(columns).assign(cost=["1", "3", "NA", ""]).to_csv()
    results = read(log, "studies=[repeats,severity]", "data={id:task,resources:cost}")
    assert value(results, "trajectory_sequence") == 0.5
    assert value(results, "resource_consistency") == pytest.approx(np.exp(-(0.5**0.5)))
    assert value(results, "compliance") == 1


def test_a_key_that_only_late_rows_have(read):
    early, late = (
        '{"confidence": 0.5, "correct": 1}\n',
        '{"confidence": 1, "correct": 0, "t": "x"}\n',
    )
    results = read(early * 150 + late, "sweep=quick", "slices=t", name="a.jsonl")
    assert value(results, "accuracy", slice="x") == 0


def test_a_folder_of_text_shards(run):
    frame = pl.DataFrame(COLUMNS).with_columns(split=pl.Series(["test"] * 60 + ["val"] * 60))
    for (split,), part in frame.group_by("split"):
        Path(f"shards/split={split}").mkdir(parents=True)
        written = part.cast({"correct": pl.Float64 if split == "val" else pl.Int64})
        written.drop("split").write_csv(f"shards/split={split}/0.csv")
    Path("shards/notes.txt").write_text("Two shards.")
    assert_same(run("shards", *SETTINGS), calsweep.evaluate(data=frame, overrides=SETTINGS))


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_apply_and_audit_keep_the_other_columns(room, read, command, monkeypatch):
    results = read(csv({"note": [" NA", "007"] * 60}), FAST)
    monkeypatch.setattr(machine, "cache_bytes", lambda _: 2 * room)
    assert command("apply", str(results.path), "preds.csv", "-o", "applied.parquet")[0] == 0
    assert command("audit", "preds.csv", "-o", "drawn.parquet", "--share", "1")[0] == 0
    for frame in map(pl.read_parquet, ("applied.parquet", "drawn.parquet")):
        assert frame["note"].to_list() == [" NA", "007"] * 60
        assert frame["question"].to_list() == COLUMNS["question"].tolist()


def test_a_changed_file_is_run_again():
    for ones in 1, 2:
        Path("a.csv").write_text("confidence,correct\n" + "1,1\n" * ones + "1,0\n" * (4 - ones))
        assert value(calsweep.run("a.csv", "out", ["sweep=quick"]), "accuracy") == ones / 4


USES = ColumnUses(
    {"confidence": "prediction", "logits": "prediction", "label": "name", "name": "name"},
    scale=None,
    drops=False,
)


def parsed(content=None, name="a.csv", room=1 << 30, uses=USES):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return ParsedFile(storage.locate(name), FORMATS[suffix_of(name)], uses, room)


def column_of(file, column="name"):
    tables = list(file.tables([column]))
    assert {table[column].type for table in tables} == {file.stored_type(column)}
    return pa.concat_tables(tables)[column].to_pylist()


def with_names(names):
    return "confidence,name\n" + "".join(f"0.5,{name}\n" for name in names)


@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"],
)
def test_odd_text_is_never_taken_for_another_encoding(encoding):
    """Accents come early or late, and blocks end within characters."""
    rng = random.Random(0)
    letters = "éñüÿàÖ" if encoding == "cp1252" else ["Ã©", *"é€—😀中文한Ж½\u200b"]
    for _ in range(40):
        odd = rng.sample(letters, 2)
        names = ["plain"] * rng.choice([0, 1, rng.randrange(60)])
        names += [
            "".join(rng.choices(odd, k=rng.randint(1, 9))) for _ in range(rng.choice([1, 30]))
        ]
        file = parsed(with_names(names).encode(encoding))
        assert column_of(file) == names
        assert ("Windows-1252" in str(file.warnings)) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("header", ["MZ", "ID3", "<meta charset=windows-1252>"])
def test_a_header_declares_no_format_or_encoding(header, encoding):
    file = parsed(f"{header},confidence,name\n1,0.5,café".encode(encoding))
    assert column_of(file) == ["café"]


@pytest.mark.parametrize("room", [0, 1 << 30])
@pytest.mark.parametrize(
    ("early", "late", "expected"),
    [
        ("1", "0.5", [1.0, 0.5]),
        ("1", "1.0", ["1", "1.0"]),
        ("1", "NA", [1, None]),
        ("1", "01", ["1", "01"]),
        ("1" * 17, "0.5", ["1" * 17, "0.5"]),
        ("", "TRUE", [None, True]),
        ("None", "3", [None, 3]),
        ("None", "low", ["None", "low"]),
        ("true", "1", ["true", "1"]),
    ],
)
def test_a_late_row_has_its_say_in_the_type(early, late, expected, room):
    names = column_of(parsed(with_names([early] * 300 + [late]), room=room))
    assert repr(names) == repr(expected[:1] * 300 + expected[1:])


def test_typing_remembers_a_bounded_number_of_words(monkeypatch):
    monkeypatch.setattr(values, "_MOST_REMEMBERED", 50)
    file = parsed(with_names([*range(3000), *np.arange(1000) + 0.5]), room=0)
    assert file.stored_type("name") == pa.float64()
    assert len(file._columns["name"]._seen) <= 100


@pytest.mark.parametrize("name", ["python.csv", "a.jsonl", "a.arrow", "a.arrows", "a.npz"])
def test_rows_are_held_only_if_all_fit(name):
    WRITERS[name](name, *overconfident(250, dtype=np.float64))
    whole = parsed(name=name)
    expected = column_of(whole, "logits")
    assert 10_000 < whole.held < 20_000
    for room in 0, whole.held // 2, whole.held - 1:
        before = pa.total_allocated_bytes()
        file = parsed(name=name, room=room)
        assert pa.total_allocated_bytes() - before < 1000
        assert (file.held, file.rows, file.value_count("logits")) == (0, 250, 1250)
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(column_of, [file] * 3, ["logits"] * 3)) == [expected] * 3
    Path(name).unlink()
    assert column_of(whole, "logits") == expected


def test_a_pass_holds_no_more_for_more_rows(monkeypatch):
    def at_once(_, convert, *block):  # how far threads have come would decide the peak
        done = Future()
        done.set_result(convert(*block))
        return done

    monkeypatch.setattr(text, "BLOCK_BYTES", 10_000)
    monkeypatch.setattr(text.ThreadPoolExecutor, "submit", at_once)
    monkeypatch.setattr(text.machine, "cores", lambda: 2)
    peaks = []
    for rows in 20_000, 200_000:
        file = parsed(with_names(f"q{row}" for row in range(rows)), room=100_000)
        before = pa.total_allocated_bytes()
        peaks.append(max(pa.total_allocated_bytes() - before for _ in file.tables(file.names)))
    assert peaks[1] < 2 * peaks[0]


def test_a_huge_record_batch_is_given_in_parts():
    with pa.ipc.new_file("a.arrow", pa.schema({"confidence": pa.float64()})) as writer:
        writer.write_table(pa.table({"confidence": np.zeros(1 << 21)}))
    assert [len(table) for table in parsed(name="a.arrow").tables(["confidence"])] == [1 << 19] * 4


def test_a_row_may_span_many_blocks():
    names = ["a", "line\r\n" * 500 + "end", "x" * 5000, "b"]
    assert column_of(parsed(with_names(f'"{name}"' for name in names))) == names


@pytest.mark.parametrize("room", [0, 1 << 30])
@pytest.mark.parametrize(("other", "expected"), [("0.5", [1.0, 0.5]), ("a", ["1", "a"])])
def test_shards_of_text_are_typed_alike(other, expected, room):
    files = [parsed(with_names([word]), f"{word}.csv", room) for word in ("1", other, "NA")]
    type_alike(files)
    assert len({file.stored_type("name") for file in files}) == 1
    assert repr([column_of(file)[0] for file in files]) == repr([*expected, None])


@pytest.mark.parametrize("names", [[1], [1, 3], [1, 2, 3]])
def test_a_file_that_changes_between_passes_is_refused(names):
    file = parsed(with_names([1, 2]), room=0)
    Path("a.csv").write_text(with_names(names))
    with pytest.raises(InputError, match="changed while it was read"):
        column_of(file)


def test_bad_predictions_are_dropped_wherever_batches_end():
    uses = ColumnUses(USES.uses, scale=None, drops=True)
    file = parsed("confidence\n0.5\n" + "sure\n" * 500, uses=uses)
    assert column_of(file, "confidence") == [0.5] + [None] * 500


@pytest.mark.parametrize(
    ("means", "row"),
    [
        (["(118.89)", "3.5"], 0),
        (["3.5", "(118.89)", "(8)"], 1),
        (["(118.89)", "(8.1)"], 0),
        (['"(1,118.89)"', "3.5"], 0),
    ],
)
def test_a_number_in_parentheses_is_blamed_and_is_no_list(means, row, run):
    Path("a.csv").write_text("mu,sd,label\n" + "".join(f"{mean},1,2\n" for mean in means))
    with pytest.raises(InputError, match=rf"row {row} .*in parentheses.*minus signs"):
        run("a.csv", "data.mean=mu", "data.std=sd")

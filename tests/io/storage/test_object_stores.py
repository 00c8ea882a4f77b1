"""S3 against moto, and GCS against an emulator, both on loopback."""

import contextlib
import logging
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from pyarrow import fs
from werkzeug.serving import make_server

import calsweep
from calsweep import InputError
from calsweep.core import wire
from calsweep.engine import pipeline
from calsweep.io import storage
from calsweep.io.read.paths import matching
from calsweep.io.storage import location
from helpers import assert_same, overconfident, statuses, wait_for
from ranks import on_ranks

SECRET = "hush/hush+1"
LOGITS, LABELS = overconfident(120)


class Moto:
    """Keeps a list of the requests, and refuses those that `refuses` picks."""

    def __init__(self):
        self.requests, self.refuses = [], lambda request: False
        self._app = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ, respond):
        kind = "COPY" if "HTTP_X_AMZ_COPY_SOURCE" in environ else environ["REQUEST_METHOD"]
        request = f"{kind} {environ['REQUEST_URI']} {environ.get('HTTP_RANGE', '')}"
        self.requests.append(request)
        if not self.refuses(request):
            return self._app(environ, respond)
        respond("403 Forbidden", [("Content-Type", "application/xml")])
        return [
            f"<Error><Code>AccessDenied</Code><Message>{self.refusal}</Message></Error>".encode()
        ]


@pytest.fixture(scope="module")
def _server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, Moto(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


@pytest.fixture(autouse=True)
def s3(_server, monkeypatch):
    """An empty bucket named `bucket`, and an environment that leads only to it."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    settings = {
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": SECRET,
        "REGION": "us-east-1",
        "ENDPOINT_URL": f"http://127.0.0.1:{_server.port}",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    moto = _server.app
    moto.refuses, moto.refusal = lambda request: False, "Over the quota"
    moto.store = fs.S3FileSystem(
        access_key="dummy",
        secret_key=SECRET,
        region="us-east-1",
        endpoint_override=settings["ENDPOINT_URL"],
        allow_bucket_creation=True,
    )
    moto.store.create_dir("bucket")
    moto.store.delete_dir_contents("bucket")
    return moto


def upload(store):
    for path in Path().rglob("*"):
        if path.is_file():
            with store.open_output_stream(f"bucket/{path}") as stream:
                stream.write(path.read_bytes())


def download(store, folder):
    for info in store.get_file_info(fs.FileSelector(f"bucket/{folder}", True, recursive=True)):
        if info.is_file:
            path = Path(info.path.removeprefix("bucket/"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(store.open_input_file(info.path).read())


def test_other_formats_and_a_report(s3, command):
    s3.store.create_dir("bucket")
    with s3.store.open_output_stream("bucket/a.csv.gz") as stream:
        stream.write(b"confidence,correct\n" + b"0.5,1\n0.5,0\n" * 10)
    results = calsweep.run("s3://bucket/a.csv.gz", "s3://bucket/out", ["sweep=quick"])
    assert results.metrics.filter(metric="accuracy")["value"].item() == 0.5
    assert command("report", "s3://bucket/out")[0] == 0
    assert b"a.csv.gz" in storage.locate("s3://bucket/out/report.html").read()


def test_a_file_that_is_too_large_for_one_copy(s3, preds, command):
    command("run", preds, "-o", "fits")
    s3.refuses = lambda request: request.startswith("COPY")
    s3.refusal = "The specified copy source is larger than the maximum allowable size"
    assert command("apply", "fits", preds, "-o", "s3://bucket/a/new.parquet")[0] == 0
    assert command("apply", "fits", preds, "-o", "new.parquet")[0] == 0
    assert storage.locate("s3://bucket/a/new.parquet").read() == Path("new.parquet").read_bytes()
    assert list(storage.locate("s3://bucket/a").entries()) == ["new.parquet"]


def test_an_object_that_is_replaced_between_passes(s3, write, run, monkeypatch):
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    write(logits=LOGITS, label=LABELS, options=plain)
    upload(s3.store)
    write(logits=LOGITS[::-1], label=LABELS[::-1], options=plain)
    fit = pipeline.fit_calibrators
    monkeypatch.setattr(pipeline, "fit_calibrators", lambda *a: upload(s3.store) or fit(*a))
    with pytest.raises(InputError, match="changed while it was read"):
        run("s3://bucket/preds.parquet")


def test_a_writer(s3, run):
    s3.store.create_dir("bucket")
    with calsweep.Writer("s3://bucket/a.parquet") as writer:
        writer.write(LOGITS, LABELS)
    assert list(storage.locate("s3://bucket").entries()) == ["a.parquet"]
    assert_same(run("s3://bucket/a.parquet"), calsweep.evaluate(LOGITS, LABELS))


def written_in_parts(batches, stop=None):
    with calsweep.Writer("s3://bucket/a.parquet") as writer:
        for _ in range(batches):
            writer.write(LOGITS.reshape(30, 4, -1), LABELS.reshape(30, 4))
        if stop:
            raise stop


def test_a_writer_parts_what_one_object_could_not_hold(s3, run, monkeypatch):
    def keys():
        files = s3.store.get_file_info(fs.FileSelector("bucket", recursive=True))
        return sorted(file.path for file in files if file.is_file)

    monkeypatch.setattr("calsweep.stream.writer.GROUP_BYTES", 1)
    monkeypatch.setattr("calsweep.stream.parts.PART_BYTES", 3 * LOGITS.nbytes)
    written_in_parts(1)
    with pytest.raises(KeyboardInterrupt):
        written_in_parts(5, KeyboardInterrupt)
    assert keys() == ["bucket/a.parquet"]
    for batches in 7, 4:
        written_in_parts(batches)
        assert len(keys()) == batches // 3 + 1
        logits = np.tile(LOGITS.reshape(30, 4, -1), (batches, 1, 1))
        expected = calsweep.evaluate(logits, np.tile(LABELS.reshape(30, 4), (batches, 1)))
        assert_same(run("s3://bucket/a.parquet"), expected, 1e-9)
    download(s3.store, "a.parquet")
    assert len(pl.read_parquet("a.parquet/")) == 480
    for lost in keys()[0], keys()[-1]:
        os.rename(lost.removeprefix("bucket/"), "aside")
        with pytest.raises(InputError, match="another is missing"):
            run("a.parquet")
        os.rename("aside", lost.removeprefix("bucket/"))
    written_in_parts(1)
    assert keys() == ["bucket/a.parquet"]


def test_a_writer_keeps_the_rows_that_the_store_refuses(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    writer = calsweep.Writer("s3://bucket/a.parquet")
    writer.write(LOGITS, LABELS)
    s3.refuses = lambda request: request.startswith(("PUT", "POST"))
    with pytest.raises(OSError, match=r"Over the quota.* The 120 rows so far are in ") as error:
        writer.close()
    assert len(pl.read_parquet(str(error.value).rpartition(" ")[2].rstrip("."))) == 120
    with pytest.raises(OSError, match="Over the quota"):
        calsweep.Writer("s3://bucket/b.parquet")


def test_a_part_that_the_store_refuses_can_be_run_with_the_earlier(s3, run, tmp_path, monkeypatch):
    (tmp_path / "a.parquet").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "a.parquet"))
    monkeypatch.setattr("calsweep.stream.writer.GROUP_BYTES", 1)
    monkeypatch.setattr("calsweep.stream.parts.PART_BYTES", 1)
    s3.refuses = lambda request: "-00001.parquet" in request
    with pytest.raises(OSError, match=r"The 240 rows so far are in .*, after the parts in s3://"):
        written_in_parts(3)
    download(s3.store, "a.parquet")
    assert run("a.parquet").jobs["rows_read"].item() == 240


def test_ranks_send_each_other_no_credentials(s3, sources, monkeypatch):
    sources(2)
    sent, encode = [], wire.encode
    upload(s3.store)
    query = f"?region=us-east-1&endpoint_override={os.environ['AWS_ENDPOINT_URL']}"
    path, fit = (f"s3://AKIAhush:{SECRET}@bucket/runs/{n}.parquet{query}" for n in (0, 1))
    monkeypatch.setattr(wire, "encode", lambda *given: sent.append(encode(*given)) or sent[-1])
    logins = set()
    connect = location._connect
    monkeypatch.setattr(location, "_connect", lambda uri, _: logins.add(uri) or connect(uri, _))
    (outcome,), results, _ = on_ranks(2, path, f"split.fit_path='{fit}'")
    assert outcome.status == "done"
    assert all("AKIAhush" in uri for uri in logins)
    assert not any(b"hush" in bytes(buffer) for message in sent for buffer in message)
    expected = calsweep.run("runs/0.parquet", "alone", ["split.fit_path=runs/1.parquet"])
    assert_same(results, expected, 1e-9)


def test_input_and_output(s3, sources, write, command):
    glob, fit = sources(2), write("val é.parquet", logits=LOGITS, label=LABELS)
    upload(s3.store)
    words = f"s3://bucket/{glob}", "-o", "s3://bucket/out/", f"split.fit_path=s3://bucket/{fit}"
    status, out, _ = command("run", *words)
    assert (status, "polars.read_parquet('s3://bucket/out/metrics/')" in out) == (0, True)
    results = calsweep.load("s3://bucket/out")
    assert_same(results, calsweep.run(glob, "local", [f"split.fit_path={fit}"]))
    assert (results.path, results.jobs["source"][1]) == (
        "s3://bucket/out",
        "s3://bucket/runs/1.parquet",
    )
    options = {"aws_allow_http": "true", "aws_endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    options |= {
        "aws_access_key_id": "dummy",
        "aws_secret_access_key": "x",
        "aws_region": "us-east-1",
    }
    assert len(pl.read_parquet("s3://bucket/out/metrics/", storage_options=options)) == 26
    assert set(storage.locate("s3://bucket/out").entries()) == {
        "bins",
        "calibrators",
        "comparisons",
        "confident_errors",
        "gates",
        "jobs",
        "metrics",
    }

    assert "0 jobs done, 2 skipped" in command("run", *words)[1]
    s3.store.copy_file("bucket/runs/0.parquet", "bucket/runs/1.parquet")
    assert "1 job done, 1 skipped" in command("run", *words, "cluster=local")[1]


def test_a_folder_of_partitions(s3, write, run):
    for split in "val", "test":
        write(f"shards/split={split}/topic=a%2Fb/part-0", logits=LOGITS, label=LABELS)
    Path("shards/_SUCCESS").touch()
    upload(s3.store)
    assert_same(run("s3://bucket/shards/", "slices=topic"), run("shards", "slices=topic"))


@pytest.mark.parametrize(
    "pattern",
    [
        "*",
        "step_?.parquet",
        "step_[!2]*",
        "{x}/{x}.parquet",
        "**/{x}.parquet",
        "a/*/c.parquet",
        "a",
        "r[1].parquet",
        "no/*",
        "*/no",
        "a/**",
        "d[1]/{x}.parquet",
    ],
)
def test_globs_match_as_on_disk(pattern, s3):
    for name in "step_10", "step_2", ".hidden", "a/a", "a/b/c", "a/.d/e", "r[1]", "d[1]/f", "d1/g":
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(f"{name}.parquet").write_text("x")
    upload(s3.store)
    expected = [match._replace(path=f"s3://bucket/{match.path}") for match in matching(pattern)]
    assert matching(f"s3://bucket/{pattern}") == expected


@pytest.mark.parametrize(("codec", "decoder"), [("snappy", "pages"), ("lz4", "pyarrow")])
def test_a_row_group_is_streamed(codec, decoder, s3, write, run, monkeypatch):
    monkeypatch.setattr("calsweep.io.read.pages.extents._REQUEST_BYTES", 1 << 20)
    monkeypatch.setattr("calsweep.io.read.shards._REMOTE_BUFFERS_BYTES", 1 << 20)
    logits = np.random.default_rng(0).standard_normal((20_000, 100), np.float32)
    path = write(options={"compression": codec}, logits=logits, label=np.zeros(20_000, int))
    size = os.path.getsize(path)
    upload(s3.store)
    s3.requests.clear()
    results = run("s3://bucket/preds.parquet")
    assert f'"decoder": "{decoder}' in results.jobs["versions"].item()
    assert results.metrics["value"].equals(run(path).metrics["value"])
    spans = [re.search(r"bytes=(\d+)-(\d+)", each) for each in s3.requests if "GET /b" in each]
    lengths = [int(span[2]) - int(span[1]) for span in spans]
    assert max(lengths) < size / 4 < size <= sum(lengths) + len(lengths) < 1.2 * size


@pytest.mark.slow
@pytest.mark.parametrize("replacing", [False, True])
@pytest.mark.parametrize(
    "step", [r"PUT .*/\.writing-\w+/2", "COPY .*/bins/", "COPY .*/calibrators/"]
)
def test_a_write_that_fails_half_way(step, replacing, s3, sources, command):
    words = "run", sources(2), "-o", "s3://bucket/out"
    earlier = replacing and calsweep.run(words[1], words[3], ["binning.bins=3"])
    refusals = iter([True])
    s3.refuses = lambda request: bool(re.match(step, request)) and next(refusals, False)
    status, out, err = command(*words)
    assert (status, "Over the quota" in err, "1 failed" in out) == (1, True, True)

    download(s3.store, "out")
    is_kept = replacing and step.startswith("PUT")
    assert ("Kept the earlier" in err) == is_kept
    rows = pl.read_parquet("out/jobs").select("step", "status").sort("step", "status").rows()
    assert rows == [(0, "done")] * is_kept + [(0, "failed"), (1, "done")]
    for table in "metrics", "bins", "calibrators":
        left = pl.read_parquet(f"out/{table}").filter(step=0)
        assert left.equals(getattr(earlier, table).filter(step=0)) if is_kept else left.is_empty()

    assert "1 job done, 1 skipped" in command(*words)[1]
    again, alone = calsweep.load(words[3]), calsweep.run(words[1], "alone")
    assert again.metrics.sort("step", maintain_order=True).equals(alone.metrics)


def test_a_store_that_stops_answering_is_not_bad_input(s3, sources, command):
    glob = sources(2)
    upload(s3.store)
    s3.refuses = lambda request: request.startswith("GET /bucket/runs/0")
    status, _, err = command("run", f"s3://bucket/{glob}", "-o", "out")
    assert (status, statuses("out"), "Traceback" in err) == (1, {0: "failed", 1: "done"}, False)


def test_no_secret_reaches_a_log_or_a_result(s3, sources, command, monkeypatch):
    glob = sources(2)
    Path("runs/2.parquet").write_text("damaged")
    upload(s3.store)
    query = f"?region=us-east-1&endpoint_override={os.environ['AWS_ENDPOINT_URL']}"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush-too")

    def uri(key):
        return f"s3://AKIAhush:{SECRET}@bucket/{key}{query}"

    fits = f"split.fit_path='{uri('runs/0.parquet')}','{uri('gone')}'"
    said = [command("run", uri(glob), "-o", uri("out"), "-m", fits)]
    assert "2 jobs done, 0 skipped as done before, 4 failed" in said[0][1]
    for words in [
        [uri("no/*")],
        [uri("x").replace("//", "/", 1)],
        [uri(glob), "-o", uri("out")],
        [uri(glob), f"data.path=[{uri('x')}"],
        [uri(glob), f"data.label={uri('x')}"],
        [uri("x").replace("bucket", "no-bucket")],
        [glob, "-o", uri("x").replace("bucket", "no-bucket")],
        ["s3://bucket/x?X-Amz-Signature=hush"],
        ["s3://bucket/x?endpoint_override=me:hush@127.0.0.1"],
        ["s3://me:a@hush/b@bucket/x"],
        ["https://me:hush@127.0.0.1/x?token=hush"],
        [glob, "split.fit_path=s3://bucket/x?session_token=hush"],
    ]:
        said.append(command("run", *words))
        assert said[-1][0] == 2, said[-1]
    results = calsweep.load(uri("out"))
    assert results.jobs["source"][0] == f"s3://bucket/runs/0.parquet{query}"
    everything = [said, results, *(getattr(results, t).rows() for t in ("jobs", "calibrators"))]
    assert "hush" not in repr(everything)


def test_a_bucket_that_is_not_there_is_refused_at_once(preds):
    with pytest.raises(InputError, match="s3://no-bucket/out cannot be written to"):
        calsweep.run(preds, "s3://no-bucket/out")


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def gcs():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # In a process of its own, as pyarrow holds the GIL while it waits for some answers.
    start = [
        "start",
        "--host=127.0.0.1",
        f"--port={port}",
        "--in-memory",
        "--default-bucket=bucket",
    ]
    command = [sys.executable, "-m", "gcp_storage_emulator", *start]
    with subprocess.Popen(command) as server, contextlib.ExitStack() as afterwards:
        afterwards.callback(server.kill)
        wait_for(lambda: is_listening(port))
        yield f"?endpoint_override=127.0.0.1:{port}&scheme=http&retry_limit_seconds=2&project_id=x"


def test_google_cloud_storage(gcs, sources, command):
    glob = sources(2)
    upload(fs.FileSystem.from_uri(f"gs://anonymous@bucket{gcs}")[0])
    words = f"gs://anonymous@bucket/{glob}{gcs}", "-o", f"gs://anonymous@bucket/out{gcs}"
    status, _, err = command("run", *words)
    assert (status, err) == (0, "")
    assert_same(calsweep.load(words[2]), calsweep.run(glob, "local"))
    assert "2 skipped" in command("run", *words)[1]

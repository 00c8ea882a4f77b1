"""Sizes beyond which a job is refused at once, rather than left to exhaust the machine."""

from calsweep.core.errors import InputError

CLASSES = 2_000_000
LINE_BYTES = 64 << 20  # of a row of text
NESTING = 100  # levels of JSON
BINS = 10_000
BINNINGS = 1_000
TEMPERATURES = 1_000
OUTCOMES = 1000  # distinct words under data.success
SLICE_BINS = 1000
PERIODS = 10_000
FOLDS = 100
CONFIDENT_ERRORS = 1_000  # of each model
RESAMPLES = 100_000
BUCKETS = 65_536
BIN_REPLICATES = 50_000_000  # bins × the larger of resamples and buckets, held at once
LEVELS = 1_000  # turns, ordered conditions, runs of a task, or rounds
TOOLS = 200
MODELS = 10_000
SLICES = 50_000  # over all of a job's models
SLICES_OF_PERIODS = 100_000
RESULT_ROWS = 50_000_000
CLASSWISE_BINS = 100
CLASS_SUMS = 50_000_000  # slices × classes, for classwise ECE
PARAMETERS = 5_000_000  # of vector scaling, over all models and folds
MATRIX_PARAMETERS = 12_000_000  # the same, of `matrix` or `dirichlet`
JOBS = 1_000_000
JOINED_ROWS = 2_000_000_000  # of a file of labels, by id
WORKERS = 1_024
RANKS = 4_096
TASKS = 1_000  # Slurm's arrays stop at 1,001 by default

LOWEST_TEMPERATURE = 0.001
HIGHEST_TEMPERATURE = 1000.0


# With fewer rows, or with only a confidence, two ranks could hold the very same by chance.
ROWS_BEYOND_CHANCE = 100


def enforce(count: int, limit: int, what: str, way_out: str) -> None:
    if count > limit:
        raise InputError(f"{what}: {count:,} is over the limit of {limit:,}. {way_out}")

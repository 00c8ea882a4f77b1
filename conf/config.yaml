# The defaults. Hydra composes the rest over them: see docs/sweeps.md.
# A single value will do wherever there is a list.

data:
  path: null              # files, folders or globs; a PATH on the command line replaces them
  labels_path: null       # a second source with the labels and other columns, joined on data.id or
                          # else by position; it may use PATH's captures

  # One prediction column: whichever of these three the file has, or the one that you set.
  logits: [logits]        # a list column, a pattern such as logit_*, or a list of columns;
                          # a scalar column is a binary logit
  probs: [probs]          # a list column, a pattern or a list of columns; a scalar is P(class 1)
  confidence: confidence  # a number, or a reply that states one; goes with `correct`, or with
                          # `prediction` and `label`
  logprob: null           # a confidence that is given as its logarithm
  top_logprobs: null      # each row's likeliest tokens: a list of {token, logprob}, or a mapping;
                          # `label` is then a token
  token_logprobs: null    # the logprobs of an answer's tokens; goes with `correct`
  answers: null           # a list of sampled answers, whose commonest is scored; goes with `label`
  uncertainty: null       # a score of any range, where higher is less sure; goes with `correct`

  # Or a forecast of a number, which `label` has observed.
  mean: null              # with `std`
  std: null
  quantiles: null         # a list column or a pattern of columns, with `levels`
  levels: null            # [0.05, 0.5, 0.95]; or a column, where each quantile has a row and `id`
                          # names the forecast
  samples: null           # a list column or a pattern; or a scalar column, where each has a row
  intervals: null         # the central ones to measure: null is [0.5, 0.8, 0.9, 0.95], or all that
                          # the quantiles have

  members: false          # true: each row has an ensemble's [members, classes], which are averaged;
                          # or the column or capture that tells apart the members' own rows
  confidence_pattern: null  # a regular expression with one group, for a confidence inside text
  sequence: sum           # or mean: how token_logprobs become one logprob

  label: label
  correct: correct
  judge: null             # a judge's verdict on every row; `correct` is then null where no person
                          # labelled it
  pass_mark: null         # a reward in `correct` of at least this is a success
  success: null           # the word(s) in `correct` that mean success, such as Correct
  fractional: false       # outcomes may lie between 0 and 1: ties, or a share of votes
  multilabel: false       # each class has a logit or probability of its own, and a label of 0 or 1
  prediction: null
  classes: null           # the label of each class, in order, where labels are not 0..K-1
  scale: null             # [low, high] of a confidence or scalar probability, such as [0, 100]
  normalize: false        # divide each row of probabilities by its sum
  absent: error           # or mask: an empty class of a vector has probability 0
  clip: null              # the least probability that NLL and the calibrators see
  target: auto            # top or positive; auto is positive for scalar logits and probs
  weight: null
  id: [auto]              # column(s) naming the unit that is resampled: question, conversation;
                          # auto looks for one with a usual name, and null makes each row a unit
  by: []                  # columns that tell models apart; each model is calibrated by itself
  abstained: auto         # a column that is true where the model held back, which is not right
  unanswered: auto        # one that is true where it gave no prediction, as after an error
  ood: null               # a column that is true for rows from outside the distribution, which need
                          # no label, and count only in the study ood
  due: all                # a model owes the rows of labels_path, and the units and slices that
                          # others have; own, for models on different test sets
  time_zone: UTC          # in which days begin, and in which a time that names no zone is read
  day_first: null         # whether 03/04/2026 is in April; null asks the column's other dates
  ignore_label: -100
  invalid: error          # or drop: leave out and count rows with NaN, null or values out of range

# Where calibrators are fitted: the first of these that applies.
split:
  fit_path: null          # 1. fit on another source, with PATH's captures: runs/{model}/val.parquet
  column: split           # 2. fit and evaluate by this column, if the file has it
  fit: val
  eval: test
  fold_column: null       # 3. cross-fitting on your own folds
  folds: 5                # 4. cross-fitting on random folds of whole units
  seed: 0

calibrators: [none, temperature]  # also vector, matrix, dirichlet, platt, beta, isotonic,
                          # histogram, and best, which chooses among them; by default a confidence
                          # gets platt too, an uncertainty platt for temperature, and a std sigma
temperatures: []          # fixed values of T to evaluate too, as the calibrator `fixed`
histogram: {bins: 15, scheme: width}  # the bins of the calibrator `histogram`

binning:                  # every count is evaluated under every scheme
  bins: [15]
  scheme: [width]         # width, mass, or logit: equal widths in log-odds, for rare events
  closed: right           # equal-width bins are (low, high]; left makes them [low, high)
  add_logit: null         # add logit where most rows share the first or last bin; null does so
                          # unless you set `scheme`

metrics: [accuracy, confidence, gap, ece, nll, brier]  # docs/metrics.md has them all
rank_by: confidence       # or entropy, mutual_information: the order of auroc, aurc and augrc
confident_errors: 10      # of each model are listed, with their file, row and data.id
row_metrics: {}           # {cost: {_target_: my.module.cost}}: the mean of f(probabilities, labels)
ways: {}                  # {stated: {confidence: reply}, sampled: {answers: samples}}: a job for each
                          # way of getting a confidence, compared with the first or compare.baseline
slices: []                # columns whose values are reported apart; [[a, b]] crosses two
slice_bins: {}            # {age: 4} slices numbers or times at quantiles; {age: [18, 65]} and
                          # {day: [2026-03-01]} at edges; {day: 1mo} by the calendar
studies: []               # tail, drift, robustness, judges, repeats, severity, abstention, routing,
                          # verification, evidence, discover, conformal, ood, monitor; each has
                          # settings under its name

bootstrap:
  resamples: 1000         # 0 turns intervals off
  level: 0.95
  seed: 0
  buckets: 2048           # null gives every unit a weight of its own: exact, and slower
  guard: unit             # intervals allow for one more unit with the worst outcome; row, for one
                          # more row, gives the usual intervals where data.id has few values

compare:
  baseline: null          # the model that the others are compared with: a value of data.by or of a
                          # capture, or a source, which may use PATH's captures
  reference: {}           # {sex: F}: the other slices of that column are compared with this one
  calibrator: none        # the calibrator that the others are compared with

gate:
  epsilon: null           # short for the rule {metric: ece, max: epsilon}; of a forecast, it bounds
                          # quantile_error and coverage_error
  rules: []               # each {metric, max or min or worse_by}, and optionally param and slices
  calibrator: none        # whose verdicts set the exit status
  min_units: 0            # slices with fewer units are listed as skipped
  slices: each            # each must pass; pooled asks that none fails, and that their mean passes
  looks: auto             # once, or many: valid however often it is run on growing data; auto is
                          # many under the study monitor

device: auto              # a GPU if there is one; or cpu, cuda, cuda:1
memory_gb: auto           # for caches, exact ranks and data.id; auto is half of what is free
resume: true              # skip jobs that the results folder has, with the same input and config

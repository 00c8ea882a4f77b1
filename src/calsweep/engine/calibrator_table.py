"""The table `calibrators`: each fit's parameters, and the rows that it has seen."""

import json
from collections.abc import Sequence

from calsweep.calibrate.calibrators import Calibrators
from calsweep.calibrate.curves import Fit
from calsweep.data.kinds.class_columns import follow_the_file
from calsweep.io.results.tables import JobTables
from calsweep.stats.plan import Plan
from calsweep.studies.study import Study


def add_calibrators(
    tables: JobTables, fits: Calibrators, plan: Plan, studies: Sequence[Study]
) -> None:
    """Add a row for each fit, with what the studies store beside its parameters."""
    assert plan.fitted is not None
    split = plan.split
    fitted_on = {"path": plan.fitted.reader.source.name, "column": f"{split.column}={split.fit}"}
    every = {(name, *at): fit for name, some in fits.by_name.items() for at, fit in some.items()}
    for key, more in (item for study in studies for item in study.stored().items()):
        if fits.temperature.in_use[key[1:]]:  # `none` has a row only for these
            fit = every.get(key, Fit({}, int(fits.temperature.valid[key[1:]])))
            every[key] = fit._replace(parameters=fit.parameters | more)
    named = getattr(plan.kind.data, str(plan.kind.role), None)
    columns = list(plan.source.scores or plan.kind.columns)
    is_in_file_order = isinstance(named, list) and follow_the_file(named, columns)
    classes = {"columns": columns} if is_in_file_order else {}
    for (name, model, column), fit in every.items():
        tables.calibrators.add(
            model=model,
            calibrator=name,
            fitted_on=fitted_on.get(plan.method, "other folds" if column else "all rows"),
            held_out_fold=plan.fold_names[column - 1] if column else None,
            n=fit.rows,
            parameters=json.dumps(classes | fit.parameters),
            converged=fit.converged,
            at_bound=fit.at_bound,
        )

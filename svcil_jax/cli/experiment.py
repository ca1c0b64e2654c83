"""`svcil --config`: run an experiment or a sweep."""

import re
from argparse import Namespace
from pathlib import Path

from svcil_jax.cli import tables
from svcil_jax.cli.progress import show_progress
from svcil_jax.errors import InputError
from svcil_jax.experiment.config_files import list_shipped_configs, read_config
from svcil_jax.experiment.planning import plan_runs
from svcil_jax.experiment.runner import run_experiment
from svcil_jax.experiment.sweep import Sweep
from svcil_jax.reporting.reports import write_report


def run(arguments: Namespace) -> None:
    """Execute the runs that `arguments` specifies, and print their results."""
    runs = plan_runs([*map(read_config, arguments.config)], arguments.overrides)
    config = runs.get("") if len(runs) == 1 else None
    names = [n if n in list_shipped_configs() else Path(n).stem for n in arguments.config]
    default_name = re.sub("[/:]", "-", "-".join([*names, config.method if config else "sweep"]))
    directory = arguments.output or Path("runs", default_name)
    part, fresh = arguments.part, arguments.fresh
    if part and (config or fresh):
        raise InputError("--part is for a sweep, and not with --fresh. Remove one of them.")
    with show_progress() as monitor:
        if config:
            results = run_experiment(config, directory, monitor, write_report, fresh=fresh)
        else:
            sweep = Sweep(runs=runs, path=directory, monitor=monitor, write_report=write_report)
            results = sweep.run_part(*part) if part else sweep.run_all(fresh=fresh)
        paths = [directory / "results.json", directory / "report.html"]
        location = " and ".join(str(path) for path in paths if path.exists()) or directory
        monitor.notice(f"The results are in {location}.")
    if results:
        (tables.print_run_tables if config else tables.print_sweep_tables)(results)

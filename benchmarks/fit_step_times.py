"""Fit the step-time model to public benchmarks, and measure its error on deployments left out of the fit.

    python -m benchmarks.fit_step_times DATA            the committed parameters: errors and false alarms
    python -m benchmarks.fit_step_times DATA --fit      fit anew, then leave out one deployment at a time

DATA holds serving-benchmarks.csv and dsa-kernel-times.csv. Every error printed is of the whole simulator.
"""

import argparse
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, median

from benchmarks.kernel_times import KernelSweep, read_sweeps
from benchmarks.serving_runs import QUANTITIES, ServingRun, read_runs
from benchmarks.step_fit import PRIOR, Problem, measure_response, replay
from kvplan.sim.steptime.parameters import FITTED, Parameters
from kvplan.spec.failure import WontStartError

ROUNDS = 2  # of simulating, then fitting to what was simulated

Errors = dict[int, dict[str, float]]  # by row, then by quantity: predicted over measured, less 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--rows", action="store_true", help="print the errors of every row")
    arguments = parser.parse_args()
    runs, left_out = read_runs(arguments.data)
    sweeps = read_sweeps(arguments.data)
    for reason, ids in left_out.items():
        print(f"{len(ids)} rows left out: {reason}")
    alarms = {run.id: alarm for run in runs if (alarm := false_alarm(run))}
    print(f"{len(runs)} runs replayed, {len(alarms)} false alarms")
    for row, alarm in alarms.items():
        print(f"  row {row}: {alarm}")
    runs = [run for run in runs if run.id not in alarms]

    fit = FITTED
    if arguments.fit:
        fit, problem = fit_all(runs, sweeps)
        print("\n" + "\n".join(f"{name} = {value}" for name, value in asdict(fit).items()))
        refits = {name: problem.fit(fit, leave_out=name, trials=8) for name in {run.name for run in runs}}
        report("Each deployment left out of the fit", runs, lambda run: refits[run.name], arguments.rows)
    report("Fitted to all", runs, lambda _: fit, arguments.rows and not arguments.fit)
    report_kernels(sweeps, fit)
    return 1 if alarms else 0


def false_alarm(run: ServingRun) -> str | None:
    """These runs took place, so none may be predicted to crash or to lose a request."""
    try:
        failures = replay(run, FITTED).failures
    except WontStartError as error:
        failures = (error.failure,)
    return next((f"{f.kind}: {f.message} {f.cause}" for f in failures if f.kind != "retraction"), None)


def fit_all(runs: list[ServingRun], sweeps: list[KernelSweep]) -> tuple[Parameters, Problem]:
    fit = PRIOR
    for _ in range(ROUNDS):
        problem = Problem([measure_response(run, fit) for run in runs], sweeps)
        fit = problem.fit(fit)
    return fit, problem


def report(
    title: str, runs: list[ServingRun], fit_for: Callable[[ServingRun], Parameters], rows: bool
) -> None:
    errors: Errors = {}
    for run in runs:
        predicted = run.predicted(replay(run, fit_for(run)).metrics)
        errors[run.id] = {name: predicted[name] / value - 1 for name, value in run.measured.items()}
    print(f"\n{title}: mean / median error (rows)\n\n| Runs | TTFT | TPOT | Throughput |\n|---|---|---|---|")
    print(_line("all", errors.values()))
    for column in ("attention", "gpu", "group"):
        for value in sorted({run.row[column] for run in runs}):
            print(_line(value, [errors[run.id] for run in runs if run.row[column] == value]))
    for name in sorted({run.name for run in runs}):
        print(_line(name, [errors[run.id] for run in runs if run.name == name]))
    for run in runs if rows else ():
        signed = "  ".join(f"{name} {error:+.0%}" for name, error in errors[run.id].items())
        load = f"{run.workload.input} + {run.workload.output} x {run.workload.concurrency}"
        print(f"{run.id:4} {run.name}, {load}: {signed}")


def report_kernels(sweeps: list[KernelSweep], fit: Parameters) -> None:
    print("\nOne attention module (in the fit): mean / median error (rows)")
    for phase in ("prefill", "decode"):
        errors = [
            predicted / measured - 1
            for sweep in sweeps
            if sweep.phase == phase
            for predicted, measured in zip(sweep.predicted_ms(fit), sweep.measured_ms, strict=True)
        ]
        print(f"  {phase}: {_summary(errors)}")


def _line(label: str, errors: Iterable[dict[str, float]]) -> str:
    rows = list(errors)
    cells = [_summary([row[name] for row in rows if name in row]) for name in QUANTITIES]
    return f"| {label} | {' | '.join(cells)} |"


def _summary(errors: list[float]) -> str:
    sizes = [abs(error) for error in errors]
    return f"{fmean(sizes):.1%} / {median(sizes):.1%} ({len(sizes)})" if sizes else "-"


if __name__ == "__main__":
    sys.exit(main())

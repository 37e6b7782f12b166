"""Measure our speed beside the usual code and the best that an expert would write or install."""

import contextlib
import functools
import gc
import multiprocessing
import tempfile
import warnings
from pathlib import Path

from benchmarks import commits
from benchmarks.harness import Result, interleave, machine, parser_for, report
from benchmarks.workloads import FURTHER, README, WORKLOADS


def beside_baselines(workload, arguments):
    """Measure one workload, and return its row of the README's table."""
    sides = {"ours": [workload.ours()], "usual": [workload.usual()], "expert": workload.experts()}
    gc.collect()
    gc.freeze()  # Or the collection before each run takes about as long as the run.
    chosen = {
        role: workload.best(contenders, arguments.stretch)
        for role, contenders in sides.items()
        if contenders
    }
    workload.check(list(chosen.values()))
    results, runs = {}, {}
    for role, (contender, setting) in chosen.items():
        name = f"{role}: {contender.name}"
        results[name] = Result(setting)
        runs[name] = functools.partial(workload.rate, contender, setting, arguments.stretch)
    interleave(runs, results, arguments.rounds)
    gc.unfreeze()
    report(workload.title, workload.unit, results)
    for remark in workload.remarks(list(chosen.values())):
        print(f"  {remark}")
    ours, *baselines = results.values()
    # An expert keeps the usual code if nothing beats it.
    position = max(range(len(baselines)), key=lambda k: baselines[k].rate)
    best = list(chosen.values())[position + 1][0]
    cells = (
        workload.title,
        ratio(ours.over(baselines[0])),
        ratio(ours.over(baselines[position])),
        best.name,
    )
    return f"| {' | '.join(cells)} |"


def beside_commit(name, folder, tree, arguments):
    """Measure our side of one workload in the working tree and in another, each in a process of its
    own.
    """
    with contextlib.ExitStack() as stack:
        now = stack.enter_context(
            commits.OtherProcess(commits.ROOT, name, folder, arguments.stretch)
        )
        # At the same setting, or a trial's luck would pass for a change.
        then = stack.enter_context(
            commits.OtherProcess(tree, name, folder, arguments.stretch, now.setting)
        )
        sides = {"working tree": now, arguments.against: then}
        results = {label: Result(side.setting) for label, side in sides.items()}
        interleave({label: side.rate for label, side in sides.items()}, results, arguments.rounds)
    title, unit = WORKLOADS[name].title, WORKLOADS[name].unit
    report(title, unit, results)
    now, then = results.values()
    return f"| {title} | {ratio(now.over(then))} |"


def ratio(value):
    return f"{value:,.0f}×" if value >= 10 else f"{value:.1f}×" if value >= 2 else f"{value:.2f}×"


def main():
    parser = parser_for(
        __doc__, WORKLOADS, default=f"the README's, which are all up to {list(README)[-1]}"
    )
    parser.add_argument(
        "--further", action="store_true", help="run the workloads that the README doesn't show"
    )
    parser.add_argument(
        "--against", metavar="COMMIT", help="compare the working tree with a commit instead"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload {unknown.pop()!r}")
    names = arguments.workloads or list(FURTHER if arguments.further else README)
    multiprocessing.set_start_method("fork")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print(machine())
    with tempfile.TemporaryDirectory(prefix="benchmarks-") as scratch:
        folder = Path(scratch)
        if arguments.against:
            tree = commits.exported(arguments.against, folder / "commit")
            rows = [beside_commit(name, folder, tree, arguments) for name in names]
            header = f"| Workload | Against {arguments.against} |\n|---|---|"
        else:
            rows = []
            for name in names:
                with contextlib.closing(WORKLOADS[name](folder)) as workload:
                    rows.append(beside_baselines(workload, arguments))
            header = (
                "| Workload | Against the usual code | Against an expert | The expert uses "
                "|\n|---|---|---|---|"
            )
    print("", header, *rows, sep="\n")


if __name__ == "__main__":
    main()

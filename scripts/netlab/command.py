"""Times alltoall through real kernel queues, with each rank in a network namespace of its own.

It needs root. No packet leaves the namespaces, and they are removed afterwards, also after Ctrl-C.
The ranks inherit the environment, so other SIDESTEP_ settings apply.
"""

import argparse
import dataclasses
import itertools
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import figure, results, units
from .bystander import Bystander
from .contenders import CONTENDERS, FLOW_MODES, Launcher
from .network import STOPS, Network
from .scenarios import MTU, SCENARIOS
from .system import LabError, find

BUILT_LIBRARY = Path(__file__).resolve().parents[2] / "target/release/libsidestep_mpi.so"


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/lab", description=__doc__)
    add = parser.add_argument
    add(
        "scenarios",
        nargs="?",
        type=units.some_of(list(SCENARIOS)),
        default="clean,slow,hotspot,shallow,incast",
        help=f"some of {', '.join(SCENARIOS)}, with commas (default: the first five)",
    )
    add("--contenders", type=units.some_of(CONTENDERS), default=CONTENDERS, help=f"some of {', '.join(CONTENDERS)}")
    add("--block", type=units.sizes, default="1MiB", help="bytes to each peer; several, with commas (default: 1MiB)")
    add("--calls", type=units.count(1, 10_000), default=15, help="how many calls are timed (default: 15)")
    add("--ranks", type=units.count(2, 1000), help="how many ranks (default: 8)")
    add("--rate", type=units.rate, help="of a switch port (default: 200Mbit/s)")
    add("--queue", type=units.size, help="what a switch port holds, such as 64k (default: the scenario's)")
    add("--delay", type=units.seconds, help="added each way, such as 10ms (default: the scenario's)")
    add("--library", type=Path, default=BUILT_LIBRARY, help="libsidestep_mpi.so (default: the release build)")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--figure", type=Path, metavar="FILE.svg", help="also draw the results")
    add("--reports", type=Path, metavar="DIR", help="keep the ranks' reports, in DIR/SCENARIO-BLOCK-CONTENDER")
    add("--from", dest="saved", type=Path, metavar="FILE.json", help="run nothing, and take the results from here")
    arguments = parser.parse_args()
    if arguments.queue is not None and arguments.queue < MTU + 14:
        parser.error(f"argument --queue: it must hold one frame of {MTU + 14} bytes")
    if arguments.figure and not arguments.figure.parent.is_dir():
        parser.error(f"argument --figure: there is no folder {arguments.figure.parent}")
    return arguments


def _measure(arguments: argparse.Namespace) -> Iterator[results.Row]:
    if os.geteuid():
        raise LabError("making network namespaces needs root")
    for program in ("ip", "tc", "sysctl", "unshare", "hostname"):
        find(program)
    if set(arguments.contenders) & set(FLOW_MODES) and not arguments.library.is_file():
        raise LabError(f"there is no {arguments.library}; run `cargo build --release`, or give --library")
    given = {name: getattr(arguments, name) for name in ("ranks", "rate", "queue", "delay")}
    overrides = {name: value for name, value in given.items() if value is not None}

    # Not under TMPDIR: Open MPI splits paths at spaces, and its sockets' paths must be short.
    with tempfile.TemporaryDirectory(prefix="sidestep-lab-", dir="/tmp") as folder:
        launcher = Launcher(Path(folder), arguments.library)
        for name, block, contender in itertools.product(arguments.scenarios, arguments.block, arguments.contenders):
            with Network(dataclasses.replace(SCENARIOS[name], **overrides)).built(Path(folder)) as network:
                bystander = Bystander(network)
                with bystander.watching():
                    job = launcher.run(network, contender, block, arguments.calls)
                if arguments.reports and contender in FLOW_MODES:
                    shutil.copytree(launcher.reports, arguments.reports / f"{name}-{block}-{contender}")
                row = results.summarise((name, block, contender), network, job, bystander, network.drops())
            yield row


def _report(arguments: argparse.Namespace) -> None:
    rows: list[results.Row] = []
    # A run takes minutes, so with --json the table still shows how far it has come.
    table = sys.stderr if arguments.json else sys.stdout
    for row in results.from_json(arguments.saved) if arguments.saved else _measure(arguments):
        print(*([] if rows else [results.HEADING]), row.line(), sep="\n", file=table, flush=True)
        rows.append(row)
    if arguments.json:
        print(results.to_json(rows))
    if arguments.figure:
        arguments.figure.write_text(figure.draw(rows), encoding="utf-8")


def main() -> int:
    arguments = _parse()
    for stop in STOPS:
        if signal.getsignal(stop) is not signal.SIG_IGN:
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        _report(arguments)
    except (LabError, OSError) as error:
        print(f"lab: {error}", file=sys.stderr)
        return 1
    return 0

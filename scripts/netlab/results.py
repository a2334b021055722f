"""One row for each run, and the rows as a table or as JSON."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median

from .bystander import Bystander
from .contenders import WARM_UP, Job
from .network import Network
from .system import LabError
from .units import show_size

FORMAT = 1
COLUMNS = "{:<14}{:>8}  {:<14}{:>9}{:>12}{:>13}{:>8}{:>8}{:>8}{:>15}{:>14}"
HEADING = COLUMNS.format(
    *("scenario", "block", "contender", "mean ms", "mean/bound", "worst/bound"),
    *("drops", "skips", "forced", "queue mean ms", "queue p99 ms"),
)
OVERLAP_COLUMNS = "{:<14}{:>8}  {:<14}{:>9}{:>12}{:>9}{:>8}"
OVERLAP_HEADING = OVERLAP_COLUMNS.format("scenario", "block", "contender", "call ms", "compute ms", "both ms", "hidden")


@dataclass(frozen=True)
class Row:
    """An unshaped network has no bound, and Open MPI no skips."""

    scenario: str
    contender: str
    ranks: int
    block_bytes: int
    rate_bits_per_second: float
    queue_bytes: int
    delay_ms: float
    calls_ms: list[float]
    mean_ms: float
    mean_over_bound: float | None
    worst_over_bound: float | None
    drops_per_call: float
    skips_per_call: float | None
    forced_sends_per_call: float | None
    queue_mean_ms: float | None
    queue_p99_ms: float | None

    def line(self) -> str:
        figures = [
            (self.mean_ms, 1),
            (self.mean_over_bound, 2),
            (self.worst_over_bound, 2),
            (self.drops_per_call, 1),
            (self.skips_per_call, 0),
            (self.forced_sends_per_call, 0),
            (self.queue_mean_ms, 2),
            (self.queue_p99_ms, 2),
        ]
        cells = ("-" if figure is None else f"{figure:.{decimals}f}" for figure, decimals in figures)
        return COLUMNS.format(self.scenario, show_size(self.block_bytes), self.contender, *cells)


def summarise(run: tuple[str, int, str], network: Network, job: Job, bystander: Bystander, drops: int) -> Row:
    (name, block, contender), scenario = run, network.scenario
    times = [end - start for start, end in job.calls]
    bounds = [scenario.bound(block, start - network.epoch) for start, _ in job.calls]
    during_calls = [
        sorted(probe.delay for probe in port if any(start <= probe.sent_at <= end for start, end in job.calls))
        for port in bystander.probes
    ]
    delays = max(filter(None, during_calls), key=fmean, default=None)
    in_all = len(times) + WARM_UP
    return Row(
        scenario=name,
        contender=contender,
        ranks=scenario.ranks,
        block_bytes=block,
        rate_bits_per_second=scenario.rate,
        queue_bytes=scenario.queue,
        delay_ms=scenario.delay * 1e3,
        calls_ms=[time * 1e3 for time in times],
        mean_ms=fmean(times) * 1e3,
        mean_over_bound=sum(times) / sum(bounds) if scenario.is_shaped else None,
        worst_over_bound=max(t / b for t, b in zip(times, bounds, strict=True)) if scenario.is_shaped else None,
        drops_per_call=max(0, drops - bystander.lost) / in_all,
        skips_per_call=None if job.skips is None else job.skips / in_all,
        forced_sends_per_call=None if job.forced_sends is None else job.forced_sends / in_all,
        queue_mean_ms=fmean(delays) * 1e3 if delays else None,
        queue_p99_ms=delays[math.ceil(0.99 * len(delays)) - 1] * 1e3 if delays else None,
    )


def overlap_line(row: Row, job: Job) -> str:
    """The medians of a job of overlap.c, and the share of the call that the computation hid."""
    call, compute, both = times = [median(end - start for start, end in job.calls[turn::3]) for turn in range(3)]
    cells = [*(f"{time * 1e3:.1f}" for time in times), f"{round(100 * (call + compute - both) / call)}%"]
    return OVERLAP_COLUMNS.format(row.scenario, show_size(row.block_bytes), row.contender, *cells)


def to_json(rows: list[Row]) -> str:
    return json.dumps({"format": FORMAT, "results": [asdict(row) for row in rows]}, indent=2)


def from_json(path: Path) -> list[Row]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise LabError(f"{path} has format {saved['format']!r}, and this release reads only {FORMAT}")
        rows = [Row(**row) for row in saved["results"]]
        for row in rows:
            row.line()
    except (KeyError, TypeError, ValueError) as cause:
        raise LabError(f"{path} is not what --json prints: {cause}") from None
    return rows

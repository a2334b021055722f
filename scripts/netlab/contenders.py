"""Starts one MPI job across the namespaces, and reads what it measured."""

import json
import math
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from .network import SUBNET, Network, address
from .system import LabError, compile_c, find

WARM_UP = 2
OVER_TCP = {"pml": "ob1", "btl": "self,tcp", "btl_tcp_if_include": "e0"}
OPEN_MPI = {
    "ompi": OVER_TCP,
    "ompi-pairwise": OVER_TCP | {"coll_tuned_use_dynamic_rules": "1", "coll_tuned_alltoall_algorithm": "2"},
    "ompi-ucx": {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any", "btl": "self"},
}
FLOW_MODES = ("off", "tokens", "rtt")
# With no setting, Sidestep races Open MPI on the calls.
SIDESTEP = (*FLOW_MODES, "auto")
CONTENDERS = (*OPEN_MPI, *SIDESTEP)
# Backends of torch.distributed. They need torch and the Python package in the Python that runs the lab.
TORCH = ("torch-gloo", "torch-sidestep")


@dataclass(frozen=True)
class Job:
    # The start and end of each timed call, in seconds on the monotonic clock.
    calls: list[tuple[float, float]]
    # Over all ranks and all calls. Open MPI has none, and torch's are not read.
    skips: int | None
    forced_sends: int | None


class Launcher:
    def __init__(self, work: Path, library: Path, overlaps: bool) -> None:
        self._work = work
        # What overlap.c or timer.c does for each call.
        self._spans, self._exchanges = (3, 2) if overlaps else (1, 1)
        self.reports = work / "reports"
        self._mpirun = find("mpirun.openmpi", "mpirun")
        self._timer = compile_c("overlap" if overlaps else "timer", work, find("mpicc.openmpi", "mpicc"))
        # LD_PRELOAD cannot name a path with a space or a colon in it.
        self._library = work / "libsidestep_mpi.so"
        self._library.symlink_to(library.resolve())

    def run(self, network: Network, contender: str, block: int, calls: int) -> Job:
        scenario, reports = network.scenario, self.reports
        shutil.rmtree(reports, ignore_errors=True)
        parameters = OPEN_MPI.get(contender, OVER_TCP) | {
            "plm_rsh_agent": str(self._agent(network)),
            "plm_rsh_no_tree_spawn": "1",
            "oob_tcp_if_include": SUBNET,
            "mpi_yield_when_idle": "1",
            "rtc": "^hwloc",
        }
        variables = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "e0"}
        if contender in SIDESTEP:
            variables |= {"LD_PRELOAD": str(self._library), "SIDESTEP_REPORT": str(reports)}
        if contender in FLOW_MODES:
            variables |= {"SIDESTEP_TRANSPORT": "ucx", "SIDESTEP_FLOW": contender}
        timer = [str(self._timer)]
        if contender in TORCH:
            variables |= {"GLOO_SOCKET_IFNAME": "e0"}
            store = self._work / "store"
            store.unlink(missing_ok=True)
            timer = [sys.executable, str(Path(__file__).with_name("timer.py")), contender.split("-")[1], str(store)]
        # Long enough for the agreed start to reach every rank.
        notice = 0.004 + 2 * scenario.delay * math.ceil(math.log2(scenario.ranks))
        patience = 60 + 2 * scenario.ranks + self._spans * (calls + WARM_UP) * (5 + 10 * scenario.bound(block, 0))
        command = ["ip", "netns", "exec", network.switch, self._mpirun, "--allow-run-as-root", "--bind-to", "none"]
        command += ["-np", str(scenario.ranks), "-H", ",".join(map(address, range(scenario.ranks)))]
        command += [word for pair in parameters.items() for word in ("--mca", *pair)]
        command += [word for name, value in variables.items() for word in ("-x", f"{name}={value}")]
        command += [*timer, *map(str, (block, WARM_UP, calls, round(notice * 1e9)))]

        lines = self._output(command, contender, patience).splitlines()
        spans = [line.split()[1:] for line in lines if line.startswith("call ")]
        if len(spans) != self._spans * calls:
            raise LabError(f"{contender} reported {len(spans) // self._spans} calls of {calls}")
        timed = [(int(start) / 1e9, int(end) / 1e9) for start, end in spans]
        if contender not in SIDESTEP:
            return Job(timed, None, None)
        ranks = [json.loads(path.read_text()) for path in reports.glob("rank-*.json")]
        taken = sum(rank["calls_taken"] for rank in ranks)
        if contender in FLOW_MODES and taken != self._exchanges * scenario.ranks * (calls + WARM_UP):
            raise LabError(f"with {contender}, Sidestep did not take every call")
        return Job(timed, sum(rank["skips"] for rank in ranks), sum(rank["forced_sends"] for rank in ranks))

    def _output(self, command: list[str], contender: str, patience: float) -> str:
        try:
            done = subprocess.run(
                command,
                env=os.environ | {"TMPDIR": str(self._work)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=patience,
                start_new_session=True,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise LabError(f"{contender} had not finished after {patience:.0f} s") from None
        if done.returncode:
            raise LabError(f"{contender} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def _agent(self, network: Network) -> Path:
        """What mpirun takes for ssh. Open MPI tells hosts apart by their names and TMPDIRs."""
        cases = "".join(f"{address(host)}) host={name} ;;\n" for host, name in enumerate(network.hosts))
        agent = self._work / "agent"
        agent.write_text(
            "#!/bin/sh\n"
            'while [ "${1#-}" != "$1" ]; do shift; done\n'
            f"case $1 in\n{cases}*) exit 1 ;;\nesac\n"
            "shift\n"
            f'export TMPDIR={shlex.quote(str(self._work))}/"$host"\n'
            'mkdir -p "$TMPDIR"\n'
            'exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"\n'
        )
        agent.chmod(0o700)
        return agent

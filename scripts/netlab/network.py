"""One network namespace for each rank, on a bridge whose ports have token-bucket queues."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from .scenarios import MTU, Scenario
from .system import STOPS, LabError, compile_c, hurry, run
from .units import KIB

SUBNET = "10.77.0.0/16"
SWITCH_ADDRESS = "10.77.255.254"
SWITCH_MAC = "02:00:00:00:ff:ff"
PORT_BURST = 32 * KIB
ADAPTER_QUEUE = 8 * KIB * KIB
# The same whatever the machine's defaults are, and with no memory from one run to the next.
SYSCTLS = (
    "net.ipv6.conf.default.disable_ipv6=1",
    "net.ipv4.tcp_slow_start_after_idle=0",
    "net.ipv4.tcp_no_metrics_save=1",
    "net.ipv4.conf.all.rp_filter=0",
    "net.ipv4.conf.default.rp_filter=0",
    "net.ipv4.conf.all.send_redirects=0",
    "net.ipv4.conf.default.send_redirects=0",
)


def address(host: int) -> str:
    return f"10.77.{host // 250}.{host % 250 + 1}"


def _mac(host: int) -> str:
    return f"02:00:00:00:{host >> 8:02x}:{host & 255:02x}"


class Network:
    """Hosts 0 to ranks - 1 run the ranks. One more, the bystander, is never shaped or delayed."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.switch = f"sidestep{os.getpid()}-switch"
        self.hosts = [f"sidestep{os.getpid()}-{host}" for host in range(scenario.ranks + 1)]
        # When the hot spot was first on port 0, on the monotonic clock.
        self.epoch = 0.0

    @contextlib.contextmanager
    def built(self, work: Path) -> Iterator["Network"]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._remove)
            self._wire()
            if self.scenario.is_shaped:
                self._shape()
            if self.scenario.delay:
                stack.enter_context(self._delayed(work))
            self.epoch = time.monotonic()
            if self.scenario.hot_dwell < float("inf"):
                stack.enter_context(self._hot_spot_moving())
            yield self

    def drops(self) -> int:
        queues = json.loads(run("tc", "-n", self.switch, "-s", "-j", "qdisc"))
        return sum(queue["drops"] for queue in queues if queue["kind"] == "tbf")

    def _wire(self) -> None:
        for name in [self.switch, *self.hosts]:
            run("ip", "netns", "add", name)
            run("ip", "netns", "exec", name, "sysctl", "-qew", *SYSCTLS)
        switch = [
            f"link add br0 address {SWITCH_MAC} mtu {MTU} up type bridge",
            f"address add {SWITCH_ADDRESS}/16 dev br0",
        ]
        for host, name in enumerate(self.hosts):
            far_end = f"name e0 address {_mac(host)} mtu {MTU} netns {name}"
            switch += [f"link add p{host} mtu {MTU} type veth peer {far_end}", f"link set p{host} master br0 up"]
        self._ip(self.switch, switch + self._neighbours("br0"))
        for host, name in enumerate(self.hosts):
            # A delayed host sends by way of the switch's router, where the delay is.
            via = f"via {SWITCH_ADDRESS}" if self.scenario.delay and host < self.scenario.ranks else ""
            lines = [
                f"address add {address(host)}/16 dev e0",
                # One frame at a time, or a queue would see 64 KiB packets.
                "link set e0 gso_max_segs 1 up",
                f"route add {SWITCH_ADDRESS} dev e0",
                f"route replace {SUBNET} {via} dev e0 src {address(host)} congctl cubic",
                f"neighbour add {SWITCH_ADDRESS} lladdr {SWITCH_MAC} dev e0",
            ]
            self._ip(name, lines + self._neighbours("e0"))

    def _neighbours(self, device: str) -> list[str]:
        """All namespaces share one limit on learnt entries, which 32 ranks would pass."""
        return [f"neighbour add {address(host)} lladdr {_mac(host)} dev {device}" for host in range(len(self.hosts))]

    def _shape(self) -> None:
        scenario = self.scenario
        ports = [self._port(port, scenario.hot_speed if port == 0 else 1) for port in range(scenario.ranks)]
        run("tc", "-n", self.switch, "-batch", "-", lines=ports)
        adapter = _bucket("e0", scenario.rate * scenario.adapter_speed, scenario.adapter_burst, ADAPTER_QUEUE)
        for name in self.hosts[:-1]:
            run("tc", "-n", name, "-batch", "-", lines=[adapter])

    def _port(self, port: int, speed: float) -> str:
        return _bucket(f"p{port}", self.scenario.rate * speed, PORT_BURST, self.scenario.queue)

    @contextlib.contextmanager
    def _delayed(self, work: Path) -> Iterator[None]:
        run("ip", "netns", "exec", self.switch, "sysctl", "-qw", "net.ipv4.ip_forward=1")
        micros = round(self.scenario.delay * 1e6)
        with contextlib.ExitStack() as stack:
            try:
                netem = f"qdisc add dev br0 root netem delay {micros}us limit 1000000"
                run("tc", "-n", self.switch, "-batch", "-", lines=[netem])
            except LabError:
                stack.enter_context(self._delay_line(micros, work))
            yield

    @contextlib.contextmanager
    def _delay_line(self, micros: int, work: Path) -> Iterator[None]:
        """For a kernel without netem: what the router forwards goes through a program first."""
        program = compile_c("delay_line", work, "cc")
        detour = ["route add default dev line table 7", "rule add iif br0 table 7"]
        self._ip(self.switch, ["tuntap add line mode tun", f"link set line mtu {MTU} txqueuelen 16384 up", *detour])
        command = ["ip", "netns", "exec", self.switch, str(program), "line", str(micros)]
        with subprocess.Popen(command, start_new_session=True) as line:
            hurry(line.pid)
            try:
                yield
            finally:
                line.kill()

    @contextlib.contextmanager
    def _hot_spot_moving(self) -> Iterator[None]:
        scenario, is_over = self.scenario, threading.Event()
        # One process for all moves, since starting one each time would take a core from the ranks.
        command = ["tc", "-n", self.switch, "-batch", "-"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as tc:

            def move() -> None:
                hurry(tc.pid)
                hurry(threading.get_native_id())
                turn = 0
                while not is_over.wait(self.epoch + (turn + 1) * scenario.hot_dwell - time.monotonic()):
                    cooled = self._port(scenario.hot_port(turn), 1)
                    turn += 1
                    heated = self._port(scenario.hot_port(turn), scenario.hot_speed)
                    print(cooled, heated, sep="\n", file=tc.stdin, flush=True)

            mover = threading.Thread(target=move, daemon=True)
            mover.start()
            try:
                yield
            finally:
                is_over.set()
                mover.join()
        if tc.returncode:
            raise LabError("tc could not move the hot spot")

    def _remove(self) -> None:
        """Whatever runs in these namespaces was started by the lab. A second Ctrl-C has to wait."""
        handlers = {stop: signal.signal(stop, signal.SIG_IGN) for stop in STOPS}
        try:
            for name in [self.switch, *self.hosts]:
                with contextlib.suppress(LabError):
                    while pids := run("ip", "netns", "pids", name).split():
                        for pid in pids:
                            with contextlib.suppress(ProcessLookupError):
                                os.kill(int(pid), signal.SIGKILL)
                    run("ip", "netns", "delete", name)
        finally:
            for stop, handler in handlers.items():
                signal.signal(stop, handler)

    @staticmethod
    def _ip(namespace: str, lines: list[str]) -> None:
        run("ip", "-n", namespace, "-batch", "-", lines=["link set lo up", *lines])


def _bucket(device: str, rate: float, burst: int, queue: int) -> str:
    return f"qdisc replace dev {device} root handle 1: tbf rate {rate:.0f}bit burst {burst} limit {queue}"

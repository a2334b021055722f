"""Another job on the same switch: it probes every port's delay, and sends the cross traffic."""

import contextlib
import ctypes
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from .network import Network, address
from .scenarios import MTU
from .system import hurry

UDP_PORT = 7777
PROBE_INTERVAL = 0.011
CROSS_INTERVAL = 0.001
CROSS_PACKET = bytes(MTU - 28)
# After a pause of its own, the sender makes up no more than this many seconds in one burst.
LONGEST_CATCH_UP = 0.005
# Linux's numbers, which the socket module lacks.
CLONE_NEWNET, SO_RCVBUFFORCE, SO_SNDBUFFORCE, SO_TIMESTAMPNS = 0x40000000, 33, 32, 35
PROBE, TIMESPEC = struct.Struct("dq"), struct.Struct("ll")


class Probe(NamedTuple):
    """When it was sent, on the monotonic clock, and how many seconds it took."""

    sent_at: float
    delay: float


class Bystander:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.probes: list[list[Probe]] = [[] for _ in range(network.scenario.ranks)]
        # Its own packets that a port dropped, which are not the ranks' drops.
        self.lost = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        is_over = threading.Event()
        with contextlib.ExitStack() as stack:
            *receivers, sender = (stack.enter_context(_socket_in(name)) for name in self._network.hosts)
            watch = stack.enter_context(ThreadPoolExecutor(1)).submit(self._watch, sender, receivers, is_over)
            stack.callback(is_over.set)
            yield
        watch.result()

    def _watch(self, sender: socket.socket, receivers: list[socket.socket], is_over: threading.Event) -> None:
        hurry(threading.get_native_id())
        scenario = self._network.scenario
        next_probe = next_cross = time.monotonic()
        while not is_over.wait(CROSS_INTERVAL if scenario.cross_load else PROBE_INTERVAL):
            now = time.monotonic()
            next_cross = max(next_cross, now - LONGEST_CATCH_UP)
            while scenario.cross_load and next_cross <= now:
                self._send(sender, CROSS_PACKET, 0)
                next_cross += (MTU + 14) * 8 / (scenario.rate * scenario.cross_load)
            if next_probe <= now:
                next_probe = now + PROBE_INTERVAL
                for port in range(scenario.ranks):
                    self._send(sender, PROBE.pack(time.monotonic(), time.time_ns()), port)
                self._receive(receivers)
        # What is still queued is not lost.
        time.sleep(min(0.5, scenario.queue * 8 / scenario.rate))
        self._receive(receivers)

    def _send(self, sender: socket.socket, packet: bytes, port: int) -> None:
        sender.sendto(packet, (address(port), UDP_PORT))
        self.lost += 1

    def _receive(self, receivers: list[socket.socket]) -> None:
        """The kernel stamps each arrival, so how late this thread runs does not matter."""
        for probes, receiver in zip(self.probes, receivers, strict=True):
            with contextlib.suppress(BlockingIOError):
                while True:
                    packet, notes, _, _ = receiver.recvmsg(PROBE.size + 1, 64, socket.MSG_DONTWAIT)
                    self.lost -= 1
                    if len(packet) == PROBE.size:
                        (sent_at, sent_ns), (seconds, nanos) = PROBE.unpack(packet), TIMESPEC.unpack(notes[0][2])
                        probes.append(Probe(sent_at, (seconds * 10**9 + nanos - sent_ns) / 1e9))


def _socket_in(namespace: str) -> socket.socket:
    """A socket keeps the namespace that it was made in, so only a passing thread enters that."""

    def make() -> socket.socket:
        with open(f"/run/netns/{namespace}", "rb") as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
        made = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        for option, value in ((SO_TIMESTAMPNS, 1), (SO_RCVBUFFORCE, 64 << 20), (SO_SNDBUFFORCE, 64 << 20)):
            made.setsockopt(socket.SOL_SOCKET, option, value)
        made.bind(("", UDP_PORT))
        return made

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(make).result()

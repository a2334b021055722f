"""The networks that the lab builds, and the least time that a call can take on each."""

import math
from dataclasses import dataclass

from .units import KIB

MTU = 9000
# A full frame on the wire, over the TCP payload in it.
FRAMING = (MTU + 14) / (MTU - 52)


@dataclass(frozen=True)
class Scenario:
    """Rates are in bits per second, sizes in bytes and times in seconds."""

    ranks: int = 8
    rate: float = 200e6
    queue: int = 4 * KIB * KIB
    delay: float = 0.0
    is_shaped: bool = True
    adapter_speed: int = 1
    adapter_burst: int = 32 * KIB
    # One port keeps this part of its rate. It is port 0, unless it moves on after each `hot_dwell`.
    hot_speed: float = 1.0
    hot_dwell: float = math.inf
    # The part of port 0's rate that another job takes.
    cross_load: float = 0.0

    def hot_port(self, turn: int) -> int:
        # A prime that does not divide the ports visits them all.
        return turn * next(prime for prime in (3, 5, 7, 11, 13) if self.ranks % prime) % self.ranks

    def bound(self, block: int, start: float) -> float:
        """What the busiest port needs for a call that begins `start` after the hot spot did."""
        return max(self._carry(port, block, start) for port in range(self.ranks)) - start

    def _carry(self, port: int, block: int, time: float) -> float:
        left = (self.ranks - 1) * block * 8 * FRAMING / self.rate
        turn = int(time // self.hot_dwell)
        while True:
            speed = (self.hot_speed if port == self.hot_port(turn) else 1) - (self.cross_load if port == 0 else 0)
            turn += 1
            change = turn * self.hot_dwell
            if time + left / speed <= change:
                return time + left / speed
            left -= (change - time) * speed
            time = change


SCENARIOS = {
    "clean": Scenario(),
    "slow": Scenario(hot_speed=0.5),
    "hotspot": Scenario(hot_speed=0.1, hot_dwell=0.1),
    "shallow": Scenario(queue=64 * KIB),
    "incast": Scenario(queue=64 * KIB, adapter_speed=10, adapter_burst=128 * KIB),
    "cross-traffic": Scenario(queue=256 * KIB, cross_load=0.5),
    "long-path": Scenario(delay=0.01),
    "unshaped": Scenario(is_shaped=False),
}

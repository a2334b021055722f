/* The seeded choices. The processes' own timing is not seeded, so a seed makes a run likely to recur, not sure to. */
#include "adapter.h"

static unsigned short state[3];
static nanos longest_delay;

uint64_t below(uint64_t bound) { return (uint64_t)nrand48(state) % bound; }

void reseed(uint64_t seed) {
    seed *= 0x9e3779b97f4a7c15;
    for (int i = 0; i < 3; i++) state[i] = seed >> 16 * (i + 1);
    longest_delay = 25000 << below(5);
}

nanos delay(void) { return below(longest_delay); }

// Kernels that stand in for a program's own, in the example and the tests.

#include "prelude.h"

DEVICE u64 first_index() { return (u64)block_index() * __nvvm_read_ptx_sreg_ntid_x() + thread_index(); }
DEVICE u64 thread_count() { return (u64)block_count() * __nvvm_read_ptx_sreg_ntid_x(); }

// Bound by arithmetic alone. Sets `sms[id]` for each SM that it runs on, of at most 1024.
extern "C" KERNEL(256, 1) void compute(u64 rounds, unsigned char *sms) {
    float a = thread_index(), b = a + 1, c = a + 2, d = a + 3;
#pragma unroll 8
    for (u32 round = 0; round < (u32)rounds; round++) {
        a = a * 0.999f + 1, b = b * 0.998f + 1, c = c * 0.997f + 1, d = d * 0.996f + 1;
    }
    sms[__nvvm_read_ptx_sreg_smid() % 1024] = a + b + c + d > 0;
}

// A byte that depends on every bit of the seed and of its position.
DEVICE unsigned char pattern(u64 seed, u64 index) {
    u64 mixed = (seed * 0xd1342543de82ef95ull + index) * 0x9e3779b97f4a7c15ull;
    return (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15ull >> 56;
}

extern "C" KERNEL(256, 1) void fill(unsigned char *bytes, u64 len, u64 seed) {
    for (u64 index = first_index(); index < len; index += thread_count()) bytes[index] = pattern(seed, index);
}

// Sets `*wrong` to the seed if a byte is not what `fill` writes.
extern "C" KERNEL(256, 1) void check(const unsigned char *bytes, u64 len, u64 seed, u64 *wrong) {
    for (u64 index = first_index(); index < len; index += thread_count()) {
        if (bytes[index] != pattern(seed, index)) *wrong = seed;
    }
}

// Keeps its stream busy.
extern "C" KERNEL(256, 1) void delay(u64 nanoseconds) {
    u64 start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
}

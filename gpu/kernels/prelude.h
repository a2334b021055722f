// The little of CUDA's headers that the kernels need, so that clang builds them without a toolkit.

#pragma once

typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE static inline __attribute__((device, always_inline))
#define KERNEL(threads, resident) __attribute__((global, launch_bounds(threads, resident)))

DEVICE u32 thread_index() { return __nvvm_read_ptx_sreg_tid_x(); }
DEVICE u32 block_index() { return __nvvm_read_ptx_sreg_ctaid_x(); }
DEVICE u32 block_count() { return __nvvm_read_ptx_sreg_nctaid_x(); }

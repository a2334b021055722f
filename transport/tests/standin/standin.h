/* What a program under scripts/standin may ask of the stand-in, through `STANDIN(name)`. */
#pragma once

#include <dlfcn.h>
#include <stdint.h>

/* Since this process began. */
struct standin_counts {
    uint64_t work_requests, registrations, deregistrations;
};
struct standin_counts standin_counts(void);

/* Begins the adapter's random choices afresh, for all processes. */
void standin_reseed(uint64_t seed);

#define STANDIN(name) ((__typeof__(&name))dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))

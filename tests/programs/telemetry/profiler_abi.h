/* NCCL's profiler interface in version VERSION, 4 or 5, declared apart from Sidestep's own view of it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#ifndef VERSION
#define VERSION 5
#endif

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "CHECK FAILED at %s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

enum { GROUP = 1, COLL = 2, P2P = 4, PROXY_OP = 8, PROXY_STEP = 16, KERNEL_CH = 64, GROUP_API = 256, COLL_API = 512 };
enum { SEND_GPU_WAIT = 8, SEND_WAIT, RECV_WAIT, RECV_FLUSH_WAIT, RECV_GPU_WAIT };
enum { IN_PROGRESS = 19, SEND_PEER_WAIT, KERNEL_CH_STOP = 22, GROUP_START_API_STOP, GROUP_END_API_START };

typedef void logger(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);

#if VERSION == 4
#define TABLE ncclProfiler_v4
#define TABLE_NAME "ncclProfiler_v4"
#define HASH_MASK_NAME(hash, mask, name) mask, name, hash
#define SINCE_5(field)
typedef uint8_t event_type;
#else
#define TABLE ncclProfiler_v5
#define TABLE_NAME "ncclProfiler_v5"
#define HASH_MASK_NAME(hash, mask, name) hash, mask, name
#define SINCE_5(field) field;
typedef uint64_t event_type;
#endif

struct descriptor {
    event_type type;
    void *parent;
    int rank;
    union {
        struct {
            uint64_t sequence;
            const char *func;
            void *send, *receive;
            size_t count;
            int root;
            const char *datatype;
            uint8_t channels, warps;
            const char *algo, *proto;
            SINCE_5(void *group)
        } coll;
        struct {
            const char *func;
            void *buffer;
            const char *datatype;
            size_t count;
            int peer;
            uint8_t channels;
        } p2p;
        struct {
            int pid;
            uint8_t channel;
            int peer, steps, chunk, is_send;
        } op;
        struct {
            const char *func;
            size_t count;
            const char *datatype;
        } coll_api;
        int step;
    };
};

struct table {
    const char *name;
    int (*init)(void **context, HASH_MASK_NAME(uint64_t hash, int *mask, const char *name), int nodes, int size,
                int rank, logger *log);
    int (*start)(void *context, void **handle, struct descriptor *descriptor);
    int (*stop)(void *handle);
    int (*record)(void *handle, int state, uint64_t *argument);
    int (*finalize)(void *context);
};

_Static_assert(sizeof(struct descriptor) == (VERSION == 4 ? 104 : 112) && sizeof(struct table) == 48, "NCCL's sizes");

/* What the library and the adapter tell each other. Each open device is one connection. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>

#define ADDRESS_VARIABLE "STANDIN_ADDRESS"
#define DEVICES_VARIABLE "STANDIN_DEVICES"
#define DIE(...) (fprintf(stderr, "standin: " __VA_ARGS__), fputc('\n', stderr), abort())

enum { MAX_DEVICES = 64, MAX_SGE = 4, MAX_INLINE = 256, MAX_QP_WR = 32768, MAX_CQE = 1 << 20, MAX_READS = 16 };
/* An object's number is its local key, and with this bit its remote key. */
enum { REMOTE_KEY = 1 << 30 };

struct post {
    uint64_t wr_id, remote_addr;
    uint64_t ordinal; /* its place in its send queue, from 1 */
    uint32_t opcode, flags, imm_data, rkey, len;
    int num_sge;
    struct ibv_sge sges[MAX_SGE];
    char inline_data[MAX_INLINE];
};

/* All but the posts are answered. */
enum verb { OPEN, RESEED, CREATE_MR, CREATE_CQ, CREATE_SRQ, CREATE_QP, MODIFY_QP, ARM, DESTROY, POST_SEND, POST_RECV };

struct request {
    enum verb verb;
    uint32_t number; /* of the object, or the device */
    union {
        int event_pipe;
        uint64_t seed;
        uint32_t srq_limit;
        struct {
            uint64_t pd;
            uint64_t address, len; /* a region's bytes, a completion queue's entries, or else the library's object */
            uint32_t access, send_cq, recv_cq, srq;
        } create;
        struct {
            struct ibv_qp_attr attr;
            int mask;
        } modify;
        struct post post;
    };
};

struct reply {
    int error;
    uint32_t number;
    int max_qp, max_srq_wr;
    bool purges; /* the destroyed queue pair's completions vanish, as on ConnectX, or stay, as on soft-RoCE */
};

/* One place of a completion queue, which the adapter writes in the process's memory. */
struct entry {
    struct ibv_wc wc;
    uint64_t qp, ordinal; /* the ordinal is 0 for a receive */
    uint8_t lap;          /* written last: how often the ring has come to this place */
};

struct event {
    uint64_t element;
    enum ibv_event_type type;
};

static inline struct sockaddr_un abstract_address(const char *name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s", name);
    return address;
}

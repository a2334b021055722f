/* Nonblocking and persistent calls. They are in a program of their own, as importing one changes the set-up. */
#pragma once

#include "../cases/cases.h"

#if defined OPEN_MPI && MPI_VERSION < 4
#include <mpi-ext.h>
#endif
#if defined OPEN_MPI && OMPI_MAJOR_VERSION < 5
#define MPI_Alltoall_init MPIX_Alltoall_init
#define MPI_Alltoallv_init MPIX_Alltoallv_init
#define MPI_Alltoallw_init MPIX_Alltoallw_init
#endif

#if MPI_VERSION < 4 || (MPI_VERSION == 4 && MPI_SUBVERSION == 0)
/* Sidestep stands in for a host that lacks these. */
__attribute__((weak)) int MPI_Request_get_status_any(int, MPI_Request *, int *, int *, MPI_Status *),
    MPI_Request_get_status_some(int, MPI_Request *, int *, int *, MPI_Status *),
    MPI_Request_get_status_all(int, MPI_Request *, int *, MPI_Status *);
#endif

/* GCC takes MPICH's MPI_STATUSES_IGNORE for an array that is too short. */
#pragma GCC diagnostic ignored "-Wstringop-overflow"

enum kind { NONBLOCKING, PERSISTENT };

/* A plain alltoall of bytes, with its buffers. */
struct exchange {
    enum kind kind;
    MPI_Comm comm;
    size_t block, len;
    int self, ranks;
    uint64_t salt;
    bool is_hosts, is_made;
    unsigned char *send, *recv;
};

struct exchange exchange_new(enum kind kind, MPI_Comm comm, size_t block, uint64_t salt);
/* Makes a persistent request, unless that has been done. */
void exchange_init(struct exchange *exchange, MPI_Request *request);
/* Fills the buffers anew and enters the call in the ledger. Starting does so too. */
void exchange_fill(struct exchange *exchange);
void exchange_start(struct exchange *exchange, MPI_Request *request);
void exchange_check(const struct exchange *exchange);
/* Checks it, and frees a persistent request and the buffers. */
void exchange_end(struct exchange *exchange, MPI_Request *request);

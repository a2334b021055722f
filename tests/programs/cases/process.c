/* The state of the process, which belongs to the program. */
#include "cases.h"

#include <fenv.h>

/* Every trap is on, even that for an inexact result, so the program itself does no arithmetic here. */
CASE(floating_point_state) {
    MPI_Comm comm = duplicate_world();
    fenv_t before;
    fegetenv(&before);
    for (size_t call = 0; call < options.calls; call++) {
        size_t block = typical_block(call % 3), len = block * size_of(comm);
        BUFFERS(send, recv, len, HEAP);
        ledger_add_uniform(comm, block);
        int traps = call % 2 ? 0 : FE_ALL_EXCEPT, rounding = call % 4 < 2 ? FE_UPWARD : FE_TONEAREST;
        fesetenv(FE_DFL_ENV);
        feenableexcept(traps);
        fesetround(rounding);
        MPI_Alltoall(send, (int)block, MPI_BYTE, recv, (int)block, MPI_BYTE, comm);
        bool is_same = !fetestexcept(FE_ALL_EXCEPT) && fegetexcept() == traps && fegetround() == rounding;
        fesetenv(&before);
        CHECK(is_same, "call %zu has changed the floating-point environment", call);
    }
    MPI_Comm_free(&comm);
}

static void sum_on_a_deep_stack(void *in, void *inout, int *len, MPI_Datatype *type) {
    (void)len, (void)type;
    volatile char locals[3 * MIB / 2];
    for (size_t at = sizeof locals; at; at -= KIB) locals[at - 1] = 0;
    *(int *)inout += *(int *)in + locals[KIB - 1];
}

/* The host runs the program's operation while a first alltoall sets up. */
CASE(reduction_during_set_up) {
    MPI_Op op;
    MPI_Comm comm = duplicate_world();
    MPI_Request request;
    int one = 1, sum;
    MPI_Op_create(sum_on_a_deep_stack, true, &op);
    MPI_Iallreduce(&one, &sum, 1, MPI_INT, op, WORLD, &request);
    checked_alltoall(8, 1, comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(sum == size_of(WORLD), "the sum is %d", sum);
    MPI_Op_free(&op);
    MPI_Comm_free(&comm);
}

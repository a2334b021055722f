/* Times MPI_Alltoall for scripts/lab, and checks every byte.
 *
 *   timer BLOCK_BYTES WARM_UP_CALLS CALLS NOTICE_NS
 *
 * Prints "call START END" for each timed call: from a start that all ranks agreed on to the last
 * rank's return, in nanoseconds on the monotonic clock. So the ranks must share one machine. */
#include "calls.h"

int main(int argc, char **argv) {
    struct run run = start_run(argc, argv);
    for (int call = -run.warm_up; call < run.calls; call++) {
        fill_blocks(&run);
        int64_t start = begin_span(&run);
        MPI_Alltoall(run.send, run.block, MPI_BYTE, run.recv, run.block, MPI_BYTE, MPI_COMM_WORLD);
        end_span(&run, start, call >= 0);
        check_blocks(&run);
    }
    return MPI_Finalize();
}

/* Times how much of an MPI_Ialltoall hides behind as much computation, and checks every byte.
 *
 * It takes the arguments of timer.c. For each call it prints three spans, as that does: the call alone, the
 * computation alone, and the call behind the computation. */
#include "calls.h"

/* Fixed work and not fixed time, so that whatever takes the core makes it longer. */
static void compute(int64_t steps) {
    for (uint64_t state = 1; steps > 0; steps--, state = state * state + 1) __asm__ volatile("" : "+r"(state));
}

static double steps_per_ns(void) {
    enum { STEPS = 1000000, TRIALS = 21 };
    double paces[TRIALS];
    for (int trial = 0; trial < TRIALS; trial++) {
        int64_t start = now_ns();
        compute(STEPS);
        paces[trial] = (double)STEPS / (double)(now_ns() - start);
    }
    return median(paces, TRIALS);
}

static int64_t time_request(struct run *run, bool is_timed, int64_t steps) {
    MPI_Request request;
    fill_blocks(run);
    int64_t start = begin_span(run);
    MPI_Ialltoall(run->send, run->block, MPI_BYTE, run->recv, run->block, MPI_BYTE, MPI_COMM_WORLD, &request);
    compute(steps);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    int64_t time = end_span(run, start, is_timed);
    check_blocks(run);
    return time;
}

int main(int argc, char **argv) {
    struct run run = start_run(argc, argv);
    double pace = steps_per_ns();
    for (int call = -run.warm_up; call < run.calls; call++) {
        int64_t steps = (int64_t)(pace * (double)time_request(&run, call >= 0, 0)), start = begin_span(&run);
        compute(steps);
        end_span(&run, start, call >= 0);
        time_request(&run, call >= 0, steps);
    }
    return MPI_Finalize();
}

/* Transposes square matrices that are spread over the ranks by rows, as a parallel FFT does.
 * A plain MPI program.  usage: transpose ORDER... */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, ranks;

/* A rank's rows are kept as one square tile for each rank. */
struct matrix {
    size_t side; /* of a tile */
    double *tiles, *received;
    double seconds_in_alltoall;
};

static double *cell(double *tiles, size_t side, int tile, size_t row, size_t column) {
    return &tiles[(tile * side + row) * side + column];
}

static void transpose(struct matrix *m) {
    int count = (int)(m->side * m->side);
    double start = MPI_Wtime();
    MPI_Alltoall(m->tiles, count, MPI_DOUBLE, m->received, count, MPI_DOUBLE, MPI_COMM_WORLD);
    m->seconds_in_alltoall += MPI_Wtime() - start;
    for (int tile = 0; tile < ranks; tile++)
        for (size_t row = 0; row < m->side; row++)
            for (size_t column = 0; column < m->side; column++)
                *cell(m->tiles, m->side, tile, row, column) = *cell(m->received, m->side, tile, column, row);
}

static double original(size_t order, size_t row, size_t column) { return (double)(row * order + column); }

/* Gives the number of wrong elements. */
static long run(size_t order) {
    size_t side = order / ranks, bytes = side * order * sizeof(double);
    struct matrix m = {side, malloc(bytes), malloc(bytes), 0};
    if (!m.tiles || !m.received) {
        fprintf(stderr, "transpose: no memory for a matrix of order %zu\n", order);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    for (size_t row = 0; row < side; row++)
        for (size_t column = 0; column < order; column++)
            *cell(m.tiles, side, (int)(column / side), row, column % side) = original(order, rank * side + row, column);

    /* With the warm-up, an odd number in all. */
    size_t rounds = 2 * (5 + 50000000 / (order * order + 500));
    transpose(&m);
    m.seconds_in_alltoall = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (size_t round = 0; round < rounds; round++) transpose(&m);
    double seconds = MPI_Wtime() - start;

    long wrong = 0;
    for (size_t row = 0; row < side; row++)
        for (size_t column = 0; column < order; column++)
            wrong += *cell(m.tiles, side, (int)(column / side), row, column % side) !=
                     original(order, column, rank * side + row);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%4zu x %-4zu %9.2f us per transpose, %9.2f us of it in MPI_Alltoall: %s\n", order, order,
               1e6 * seconds / rounds, 1e6 * m.seconds_in_alltoall / rounds, wrong ? "WRONG" : "correct");
    fflush(stdout);
    free(m.tiles);
    free(m.received);
    return wrong;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int status = argc > 1 ? 0 : 2;
    for (int i = 1; i < argc && !status; i++) {
        char *end;
        long order = strtol(argv[i], &end, 10);
        status = *end || order < 1 || order > 32768 || order % ranks ? 2 : run((size_t)order) != 0;
    }
    if (status == 2 && rank == 0) fprintf(stderr, "usage: transpose ORDER...  (multiples of %d, up to 32768)\n", ranks);
    MPI_Finalize();
    return status;
}

/* Times the transposes of a 3-D FFT of complex doubles: MPI_Alltoallw against PMPI_Alltoallw, in turns.
 *
 * Each transpose is one call with subarray types and no packing, as Dalcin, Mortensen and Keyes describe it.
 * usage: transposes [--fresh-types] [--alloc-mem] EDGE...
 * The first option makes and frees the types within each timed call. The second takes the arrays from MPI_Alloc_mem.
 * Prints a line for each case: edge, decomposition, direction, host's and preloaded microseconds, and their ratio. */
#include "../timing.h"

#include <stdbool.h>
#include <string.h>

enum { AXES = 3, LEAST_TURNS = 5, MOST_TURNS = 101, LONGEST_EDGE = 1024 };
enum { HOST, PRELOADED, CONTENDERS };
enum { FORWARD, BACKWARD, DIRECTIONS };

/* After the least turns, a decomposition gets this long. */
#define BUDGET_NS 600000000

typedef struct {
    double re, im;
} number;

/* One rank's part of the cube, in C order. */
struct box {
    int first[AXES], len[AXES];
    number *data;
};

/* Among `comm`, one side has all of `axis` and splits it between the ranks. */
struct side {
    struct box *box;
    int axis;
    MPI_Datatype *types;
};

struct transpose {
    MPI_Comm comm;
    int ranks, *ones, *zeros;
    struct side sides[2];
};

static int edge;
static bool has_fresh_types, has_alloc_mem;

static void *allocate(size_t len) {
    void *memory = malloc(len);
    if (!memory) give_up("out of memory");
    return memory;
}

static int first_of(int part, int parts) { return (int)((int64_t)edge * part / parts); }

static void split(struct box *box, int axis, int part, int parts) {
    box->first[axis] = first_of(part, parts);
    box->len[axis] = first_of(part + 1, parts) - box->first[axis];
}

/* The box that has all of `whole`, with the other two axes spread over the grid. */
static struct box pencil(int whole, const int place[2], const int grid[2]) {
    struct box box;
    for (int axis = 0, spread = 0; axis < AXES; axis++) {
        if (axis == whole) {
            split(&box, axis, 0, 1);
        } else {
            split(&box, axis, place[spread], grid[spread]);
            spread++;
        }
    }
    size_t len = sizeof(number) * box.len[0] * box.len[1] * box.len[2];
    if (has_alloc_mem)
        MPI_Alloc_mem((MPI_Aint)len, MPI_INFO_NULL, &box.data);
    else
        box.data = allocate(len);
    return box;
}

/* Writes, or checks, the values that are this call's alone. */
static bool visit(const struct box *box, double call, bool writes) {
    number *row = box->data;
    int wrong = 0, len = box->len[2];
    for (int i = 0; i < box->len[0]; i++) {
        for (int j = 0; j < box->len[1]; j++, row += len) {
            double place = ((double)(box->first[0] + i) * edge + box->first[1] + j) * edge + box->first[2];
            double re = place + call, im = place - call;
            if (writes)
                for (int k = 0; k < len; k++) row[k] = (number){re + k, im + k};
            else
                for (int k = 0; k < len; k++) wrong |= (row[k].re != re + k) | (row[k].im != im + k);
        }
    }
    return !wrong;
}

static void make_types(struct transpose *transpose) {
    for (struct side *side = transpose->sides; side < transpose->sides + 2; side++) {
        for (int peer = 0; peer < transpose->ranks; peer++) {
            struct box part = *side->box;
            memset(part.first, 0, sizeof part.first);
            split(&part, side->axis, peer, transpose->ranks);
            MPI_Type_create_subarray(AXES, side->box->len, part.len, part.first, MPI_ORDER_C, MPI_C_DOUBLE_COMPLEX,
                                     &side->types[peer]);
            MPI_Type_commit(&side->types[peer]);
        }
    }
}

static void free_types(struct transpose *transpose) {
    for (int side = 0; side < 2; side++)
        for (int peer = 0; peer < transpose->ranks; peer++) MPI_Type_free(&transpose->sides[side].types[peer]);
}

/* From the box that has all of `axis` to the one that has all of the axis before. */
static struct transpose plan(struct box boxes[AXES], int axis, int group, int place) {
    struct transpose it = {.sides = {{&boxes[axis], axis, NULL}, {&boxes[axis - 1], axis - 1, NULL}}};
    MPI_Comm_split(MPI_COMM_WORLD, group, place, &it.comm);
    MPI_Comm_size(it.comm, &it.ranks);
    it.ones = allocate(sizeof(int) * it.ranks), it.zeros = allocate(sizeof(int) * it.ranks);
    for (int peer = 0; peer < it.ranks; peer++) it.ones[peer] = 1, it.zeros[peer] = 0;
    for (int side = 0; side < 2; side++) it.sides[side].types = allocate(sizeof(MPI_Datatype) * it.ranks);
    if (!has_fresh_types) make_types(&it);
    return it;
}

static void forget(struct transpose *it) {
    if (!has_fresh_types) free_types(it);
    MPI_Comm_free(&it->comm);
    free(it->ones), free(it->zeros), free(it->sides[0].types), free(it->sides[1].types);
}

static double time_call(struct transpose *it, int direction, int contender) {
    static double call;
    struct side *from = &it->sides[direction], *to = &it->sides[!direction];
    visit(from->box, ++call, true);
    int64_t start = start_together();
    if (has_fresh_types) make_types(it);
    (contender == HOST ? PMPI_Alltoallw : MPI_Alltoallw)(from->box->data, it->ones, it->zeros, from->types,
                                                        to->box->data, it->ones, it->zeros, to->types, it->comm);
    if (has_fresh_types) free_types(it);
    double time = microseconds_since(start);
    if (!visit(to->box, call, false)) give_up(contender == HOST ? "wrong data from the host MPI" : "wrong data");
    return time;
}

/* Along an axis of the grid that has one rank there is nothing to transpose. */
static void measure(const char *name, const int grid[2], int rank) {
    int place[2] = {rank / grid[1], rank % grid[1]}, steps = 0, turns = 0;
    struct box boxes[AXES];
    for (int axis = 0; axis < AXES; axis++) boxes[axis] = pencil(axis, place, grid);
    struct transpose transposes[2];
    for (int along = 1; along >= 0; along--)
        if (grid[along] > 1) transposes[steps++] = plan(boxes, along + 1, place[!along], place[along]);

    double times[DIRECTIONS][CONTENDERS][MOST_TURNS], ratios[DIRECTIONS][MOST_TURNS];
    int64_t start = now_ns();
    /* Turn -1 sets up and touches every page, and is not counted. */
    for (int turn = -1; turn < MOST_TURNS && (turn < LEAST_TURNS || greatest(now_ns() - start) < BUDGET_NS); turn++) {
        for (int order = 0; order < CONTENDERS; order++) {
            int contender = (order + turn) & 1;
            for (int direction = 0; direction < DIRECTIONS; direction++) {
                double time = 0;
                for (int step = 0; step < steps; step++)
                    time += time_call(&transposes[direction == FORWARD ? step : steps - 1 - step], direction, contender);
                if (turn >= 0) times[direction][contender][turn] = time;
            }
        }
        turns = turn + 1;
    }
    for (int direction = 0; direction < DIRECTIONS && rank == 0; direction++) {
        double *host = times[direction][HOST], *preloaded = times[direction][PRELOADED];
        for (int turn = 0; turn < turns; turn++) ratios[direction][turn] = host[turn] / preloaded[turn];
        printf("%d %s %s %.1f %.1f %.3f\n", edge, name, direction == FORWARD ? "forward" : "backward",
               median(host, turns), median(preloaded, turns), median(ratios[direction], turns));
        fflush(stdout);
    }
    for (int step = 0; step < steps; step++) forget(&transposes[step]);
    for (int axis = 0; axis < AXES; axis++) {
        if (has_alloc_mem)
            MPI_Free_mem(boxes[axis].data);
        else
            free(boxes[axis].data);
    }
}

int main(int argc, char **argv) {
    int rank, ranks, grid[2] = {0, 0};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require_one_machine();
    MPI_Dims_create(ranks, 2, grid);
    int index = 1;
    for (; index < argc; index++) {
        if (!strcmp(argv[index], "--fresh-types"))
            has_fresh_types = true;
        else if (!strcmp(argv[index], "--alloc-mem"))
            has_alloc_mem = true;
        else
            break;
    }
    if (ranks < 2 || index == argc) give_up("usage: mpirun -np 2 transposes [--fresh-types] [--alloc-mem] EDGE...");
    for (; index < argc; index++) {
        char *end;
        long given = strtol(argv[index], &end, 10);
        if (*end || given < ranks || given > LONGEST_EDGE) give_up("an edge is a number from the rank count to 1024");
        edge = (int)given;
        measure("slab", (int[]){ranks, 1}, rank);
        measure("pencil", (int[]){grid[1], grid[0]}, rank);
    }
    MPI_Finalize();
    return 0;
}

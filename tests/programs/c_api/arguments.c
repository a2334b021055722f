/* Null, out-of-range and ill-fitting arguments. */
#include "c_api.h"

static int broken_allgather(const void *send, void *recv, size_t bytes, void *user) {
    (void)send, (void)recv, (void)bytes, (void)user;
    return 17;
}

static void bad_setting(const char *setting, sidestep_status_t status, const char *words) {
    const char *settings[] = {setting, NULL};
    sidestep_context_params_t params = {sizeof params, settings};
    sidestep_context_t *context = (void *)&params;
    FAILS(sidestep_context_create(&params, &context), status, words);
    CHECK(context == NULL, "a failed call left a handle");
}

static void bad_teams(sidestep_context_t *context) {
    sidestep_team_t *team;
    sidestep_team_params_t good = world_params(), params;
    INVALID(sidestep_team_create(NULL, &good, &team), "`context` is null");
    INVALID(sidestep_team_create(context, NULL, &team), "`params` is null");
    INVALID(sidestep_team_create(context, &good, NULL), "`team` is null");
#define WITH(change) (params = good, params.change, sidestep_team_create(context, &params, &team))
    INVALID(WITH(rank = -1), "`rank` is -1");
    INVALID(WITH(rank = size), "there is no rank");
    INVALID(WITH(size = 0), "there is no rank");
    INVALID(WITH(size = 1 << 30), "up to 65536");
    INVALID(WITH(allgather = NULL), "`allgather` is null");
    FAILS(WITH(allgather = broken_allgather), SIDESTEP_ERR_SETUP, "returned 17");
    FAILS(WITH(rank = 0), SIDESTEP_ERR_SETUP, "where rank 1 of");

    sidestep_context_t *other = new_context(rank ? "SIDESTEP_FLOW=off" : "SIDESTEP_FLOW = Tokens");
    FAILS(sidestep_team_create(other, &good, &team), SIDESTEP_ERR_SETTING, "SIDESTEP_FLOW");
    OK(sidestep_context_destroy(other));

    sidestep_rendezvous_params_t meeting = {.struct_size = sizeof meeting, .rank = 2, .size = 2};
    INVALID(sidestep_team_rendezvous(NULL, NULL, &team), "`context` is null");
    INVALID(sidestep_team_rendezvous(context, NULL, NULL), "`team` is null");
    INVALID(sidestep_team_rendezvous(context, &meeting, &team), "need an `address`");
    meeting.address = "127.0.0.1:1";
    INVALID(sidestep_team_rendezvous(context, &meeting, &team), "2");
    meeting.address = "\xff";
    INVALID(sidestep_team_rendezvous(context, &meeting, &team), "`address` is not UTF-8");
}

static void bad_memory(sidestep_context_t *context) {
    void *memory;
    sidestep_mem_t *registration;
    INVALID(sidestep_mem_alloc(NULL, 1, &memory), "`context` is null");
    INVALID(sidestep_mem_alloc(context, 1, NULL), "`memory` is null");
    FAILS(sidestep_mem_alloc(context, SIZE_MAX, &memory), SIDESTEP_ERR_RESOURCE, "more than this machine has");
    OK(sidestep_mem_alloc(context, 0, &memory));
    INVALID(sidestep_mem_free(NULL, memory), "`context` is null");
    OK(sidestep_mem_free(context, memory));
    INVALID(sidestep_mem_free(context, memory), "not an allocation");
    INVALID(sidestep_mem_free(context, &memory), "not an allocation");
    INVALID(sidestep_mem_register(NULL, &memory, 1, &registration), "`context` is null");
    INVALID(sidestep_mem_register(context, NULL, 1, &registration), "`memory` is null");
    INVALID(sidestep_mem_register(context, &memory, SIZE_MAX, &registration), "beyond any memory");
    INVALID(sidestep_mem_register(context, &memory, 1, NULL), "`registration` is null");
}

static void bad_partitions(void) {
    sidestep_partition_t *partition;
    sidestep_partition_params_t params = {.struct_size = sizeof params, .device = 1000, .sm_count = 8};
    void *stream;
    int count;
    INVALID(sidestep_partition_create(NULL, &partition, NULL), "`params` is null");
    INVALID(sidestep_partition_create(&params, NULL, NULL), "`communication` is null");
    FAILS(sidestep_partition_create(&params, &partition, NULL), SIDESTEP_ERR_GPU, "");
    params.sm_count = -8;
    INVALID(sidestep_partition_create(&params, &partition, NULL), "`sm_count` is -8");
    params.flags = 4;
    INVALID(sidestep_partition_create(&params, &partition, NULL), "unknown bits 0x4");
    INVALID(sidestep_partition_sm_count(NULL, &count), "`partition` is null");
    INVALID(sidestep_partition_stream(NULL, SIDESTEP_STREAM_SEND, &stream), "`partition` is null");
    INVALID(sidestep_partition_stream(NULL, 4, &stream), "`role` is 4");
}

CASE(bad_handles) {
    CHECK(!strcmp(sidestep_status_string(SIDESTEP_ERR_PEER_LOST), "peer lost"), "wrong words");
    CHECK(!strcmp(sidestep_status_string(-1000), "unknown status"), "wrong words");
    INVALID(sidestep_context_create(NULL, NULL), "`context` is null");
    bad_setting("SIDESTEP_FLOW=fast", SIDESTEP_ERR_SETTING, "rtt, tokens or off");
    bad_setting("SIDESTEP_FLOW", SIDESTEP_ERR_INVALID_ARGUMENT, "not NAME=value");
    bad_setting("progress_thread=on", SIDESTEP_ERR_INVALID_ARGUMENT, "SIDESTEP_PROGRESS_THREAD");

    sidestep_context_t *context = new_context(NULL);
    bad_teams(context);
    bad_memory(context);
    bad_partitions();

    sidestep_team_t *team = new_team(context);
    sidestep_alltoall_args_t args = {.struct_size = sizeof args, .element_size = 1};
    sidestep_counters_t counters = {.struct_size = sizeof counters};
    sidestep_request_t *request;
    int number;
    INVALID(sidestep_team_rank(NULL, &number), "`team` is null");
    INVALID(sidestep_team_rank(team, NULL), "`rank` is null");
    INVALID(sidestep_team_size(NULL, &number), "`team` is null");
    INVALID(sidestep_team_size(team, NULL), "`size` is null");
    INVALID(sidestep_team_counters(NULL, &counters), "`team` is null");
    INVALID(sidestep_team_counters(team, NULL), "`counters` is null");
    INVALID(sidestep_team_synchronize(NULL), "`team` is null");
    INVALID(sidestep_alltoall(NULL, &args), "`team` is null");
    INVALID(sidestep_alltoall_start(NULL, &args, &request), "`team` is null");
    INVALID(sidestep_alltoall_init(NULL, &args, &request), "`team` is null");
    INVALID(sidestep_request_start(NULL), "`request` is null");
    INVALID(sidestep_request_test(NULL), "`request` is null");
    INVALID(sidestep_request_wait(NULL), "`request` is null");

    /* None of those has harmed the team, and nor do these. */
    OK(sidestep_alltoall_start(team, &args, &request));
    INVALID(sidestep_request_start(request), "sidestep_alltoall_init");
    OK(sidestep_request_free(request));
    OK(sidestep_alltoall_init(team, &args, &request));
    OK(sidestep_request_test(request));
    OK(sidestep_request_start(request));
    INVALID(sidestep_request_start(request), "wait for it first");
    OK(sidestep_request_wait(request));
    OK(sidestep_team_destroy(team));
    INVALID(sidestep_request_start(request), "the team has been destroyed");
    OK(sidestep_request_free(request));

    OK(sidestep_mem_free(context, NULL));
    OK(sidestep_mem_deregister(NULL) | sidestep_request_free(NULL) | sidestep_partition_destroy(NULL));
    OK(sidestep_team_destroy(NULL) | sidestep_context_destroy(NULL));
    OK(sidestep_context_destroy(context));
}

static sidestep_status_t call_alone(sidestep_context_t *, const sidestep_alltoall_args_t *, int form);

CASE(bad_blocks) {
    sidestep_context_t *context = new_context(NULL);
    char bytes[2 * MAX_RANKS];
    size_t ones[MAX_RANKS], zeros[MAX_RANKS] = {0}, far[MAX_RANKS] = {SIZE_MAX};
    for (int peer = 0; peer < MAX_RANKS; peer++) ones[peer] = 1;
    sidestep_alltoall_args_t args, good = {
        .struct_size = sizeof good, .send = bytes, .recv = bytes + MAX_RANKS, .element_size = 1, .count = 1};

    for (int form = 0; form < 3; form++) {
#define ALONE(...) (args = good, __VA_ARGS__, call_alone(context, &args, form))
        OK(call_alone(context, &good, form));
        INVALID(call_alone(context, NULL, form), "`args` is null");
        INVALID(ALONE(args.struct_size = 0), "`args->struct_size` is 0");
        INVALID(ALONE(args.send = NULL), "`send` is null");
        INVALID(ALONE(args.recv = NULL), "`recv` is null");
        INVALID(ALONE(args.recv = bytes), "SIDESTEP_IN_PLACE");
        INVALID(ALONE(args.element_size = 0), "`element_size` is 0");
        INVALID(ALONE(args.count = (size_t)-1), "beyond any memory");
        INVALID(ALONE(args.count = 1ul << 32, args.element_size = 1ul << 32), "beyond any memory");
        INVALID(ALONE(args.send_offsets = far), "beyond any memory");
        INVALID(ALONE(args.send_counts = ones), "both given");
        INVALID(ALONE(args.send_counts = args.recv_counts = ones), "`count` is not 0");
        INVALID(ALONE(args.flags = 8), "unknown bits 0x8");
        INVALID(ALONE(args.flags = SIDESTEP_IN_PLACE), "in place");
        INVALID(ALONE(args.stream = bytes), "SIDESTEP_CUDA");
        FAILS(ALONE(args.flags = SIDESTEP_CUDA, args.device = 1000), form ? SIDESTEP_ERR_INVALID_ARGUMENT : SIDESTEP_ERR_GPU, "");
        FAILS(ALONE(args.count = 0, args.send_counts = ones, args.recv_counts = zeros), SIDESTEP_ERR_LENGTH_MISMATCH, "sends 1 bytes");
    }

    /* One rank's mistake releases the others. */
    sidestep_team_t *team = new_team(context);
    args = good, args.recv_offsets = zeros;
    if (rank == 0) INVALID(sidestep_alltoall(team, &args), "overlaps another");
    else FAILS(sidestep_alltoall(team, &good), SIDESTEP_ERR_PEER_FAILED, "rank 0");
    OK(sidestep_team_destroy(team));
    OK(sidestep_context_destroy(context));
}

static int allgather_alone(const void *send, void *recv, size_t bytes, void *user) {
    memcpy(recv, send, bytes);
    return user != NULL;
}

/* In a new team of one, as a bad call fails its team. */
static sidestep_status_t call_alone(sidestep_context_t *context, const sidestep_alltoall_args_t *args, int form) {
    sidestep_team_params_t params = {.struct_size = sizeof params, .size = 1, .allgather = allgather_alone};
    sidestep_team_t *team;
    sidestep_request_t *request = NULL;
    OK(sidestep_team_create(context, &params, &team));
    sidestep_status_t status = form == 0   ? sidestep_alltoall(team, args)
                               : form == 1 ? sidestep_alltoall_start(team, args, &request)
                                           : sidestep_alltoall_init(team, args, &request);
    if (form == 2 && status == SIDESTEP_OK) status = sidestep_request_start(request);
    if (request) status = sidestep_request_free(request);
    OK(sidestep_team_destroy(team));
    return status;
}

/* The first release's layouts, and structs from a later one. */
CASE(struct_sizes) {
#define ENDS_AT(type, field, end) _Static_assert(offsetof(type, field) + sizeof(((type *)0)->field) == end, #type)
    ENDS_AT(sidestep_context_params_t, settings, 16);
    ENDS_AT(sidestep_team_params_t, user, 32);
    ENDS_AT(sidestep_rendezvous_params_t, timeout_ms, 48);
    ENDS_AT(sidestep_alltoall_args_t, stream, 88);
    ENDS_AT(sidestep_counters_t, forced_sends, 104);
    ENDS_AT(sidestep_partition_params_t, flags, 32);

    struct {
        sidestep_context_params_t known;
        size_t newer;
    } params = {{.struct_size = sizeof params}, 1};
    sidestep_context_t *context;
    INVALID(sidestep_context_create(&params.known, &context), "does not have");
    params.newer = 0;
    OK(sidestep_context_create(&params.known, &context));

    sidestep_team_t *team = new_team(context);
    struct {
        sidestep_counters_t known;
        size_t newer, beyond;
    } counters = {{.struct_size = sizeof counters - sizeof counters.beyond}, 5, 5};
    OK(sidestep_team_counters(team, &counters.known));
    CHECK(counters.known.struct_size == sizeof counters - 8 && counters.newer == 0 && counters.beyond == 5, "wrong tail");
    counters.known.struct_size = 1 << 20;
    INVALID(sidestep_team_counters(team, &counters.known), "struct_size");
    OK(sidestep_context_destroy(context));
    OK(sidestep_team_destroy(team));
}

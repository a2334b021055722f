/* Runs a command, and is the adapter of all its processes until it ends. Being their ancestor, it may reach their
 * memory under Yama too. scripts/standin has the options. */
#include <getopt.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "adapter.h"

enum { COMMAND, LISTENER, FIRST_CONTEXT, MAX_WATCHED = 1024 };

struct options options = {.devices = 1, .max_qp = 131072, .max_srq_wr = 32767};
struct totals totals;
static struct pollfd watched[MAX_WATCHED];
static struct context *contexts[MAX_WATCHED];
static int count = FIRST_CONTEXT;

static nanos clock_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (nanos)1000000000 + now.tv_nsec;
}

static void listen_for_processes(void) {
    char text[64];
    sprintf(text, "%d", options.devices), setenv(DEVICES_VARIABLE, text, true);
    sprintf(text, "sidestep-standin-%d-%" PRId64, getpid(), clock_now()), setenv(ADDRESS_VARIABLE, text, true);
    struct sockaddr_un address = abstract_address(text);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (bind(fd, &address, sizeof address) || listen(fd, MAX_WATCHED)) DIE("cannot listen: %m");
    watched[LISTENER] = (struct pollfd){fd, .events = POLLIN};
}

static pid_t start(char **command) {
    pid_t pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        execvp(*command, command);
        fprintf(stderr, "standin: cannot run %s: %m\n", *command), _exit(127);
    }
    watched[COMMAND] = (struct pollfd){syscall(SYS_pidfd_open, pid, 0), .events = POLLIN};
    if (watched[COMMAND].fd < 0) DIE("cannot start %s: %m", *command);
    return pid;
}

static void admit(void) {
    struct ucred peer;
    int fd = accept4(watched[LISTENER].fd, NULL, NULL, SOCK_CLOEXEC);
    if (count == MAX_WATCHED || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}))
        DIE("cannot admit another process");
    if (peer.uid != geteuid()) return (void)close(fd);
    contexts[count] = calloc(1, sizeof(struct context));
    contexts[count]->pid = peer.pid;
    watched[count++] = (struct pollfd){fd, .events = POLLIN};
}

static void hear(int index) {
    struct request request;
    struct reply reply;
    ssize_t len;
    while ((len = recv(watched[index].fd, &request, sizeof request, MSG_DONTWAIT)) == sizeof request)
        if (serve(contexts[index], &request, &reply, clock_now()))
            send(watched[index].fd, &reply, sizeof reply, MSG_NOSIGNAL);
    if (len < 0 && errno == EAGAIN) return;
    close_context(contexts[index]), close(watched[index].fd);
    count--, contexts[index] = contexts[count], watched[index] = watched[count];
}

static void run(void) {
    prctl(PR_SET_TIMERSLACK, 1);
    while (!watched[COMMAND].revents) {
        nanos now = clock_now(), next = now + 1000000000;
        struct object *qp;
        LIST_FOREACH(qp, &queue_pairs, link) {
            nanos due = advance(qp, now);
            next = due < next ? due : next;
        }
        nanos wait = next > now ? next - now : 0;
        if (ppoll(watched, count, &(struct timespec){wait / 1000000000, wait % 1000000000}, NULL) <= 0) continue;
        for (int index = count - 1; index >= FIRST_CONTEXT; index--)
            if (watched[index].revents) hear(index);
        if (watched[LISTENER].revents) admit();
    }
}

static void write_totals(const char *path) {
    FILE *file = fopen(path, "w");
    if (!file) DIE("cannot write %s: %m", path);
    fprintf(file,
            "{\"work_requests\": %" PRIu64 ", \"registrations\": %" PRIu64 ", \"most_queue_pairs\": %" PRIu64
            ", \"overtakings\": %" PRIu64 ", \"rnr_naks\": %" PRIu64 "}\n",
            totals.work_requests, totals.registrations, totals.most_queue_pairs, totals.overtakings, totals.rnr_naks);
    fclose(file);
}

int main(int argc, char **argv) {
    static const struct option flags[] = {
        {"seed", required_argument, NULL, 's'},   {"devices", required_argument, NULL, 'd'},
        {"max-qp", required_argument, NULL, 'q'}, {"max-srq-wr", required_argument, NULL, 'r'},
        {"early-acks", no_argument, NULL, 'a'},   {"totals", required_argument, NULL, 't'},
        {0},
    };
    const char *totals_path = NULL;
    reseed(1);
    for (int flag; (flag = getopt_long(argc, argv, "+", flags, NULL)) != -1;) {
        switch (flag) {
        case 's': reseed(strtoull(optarg, NULL, 0)); break;
        case 'd': options.devices = atoi(optarg); break;
        case 'q': options.max_qp = atoi(optarg); break;
        case 'r': options.max_srq_wr = atoi(optarg); break;
        case 'a': options.acks_early = true; break;
        case 't': totals_path = optarg; break;
        default: return 2;
        }
    }
    if (optind == argc) return fputs("standin: no command was given\n", stderr), 2;
    listen_for_processes();
    int status, pid = start(argv + optind);
    run();
    waitpid(pid, &status, 0);
    if (totals_path) write_totals(totals_path);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

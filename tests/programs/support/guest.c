/* What Sidestep's descriptors and threads must be like in any program, and how a program may confine it. */
#include "support.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

bool is_sidesteps_descriptor(int fd) {
    char path[32], target[64] = {0};
    struct sockaddr_un name = {0};
    if (fcntl(fd, F_GETFD) < 0) return false;
    if (!getsockname(fd, (struct sockaddr *)&name, &(socklen_t){sizeof name}))
        return name.sun_family == AF_UNIX && !memcmp(name.sun_path, "\0sidestep-", 10);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return readlink(path, target, sizeof target - 1) > 0 && strstr(target, "memfd:sidestep");
}

static void check_thread(const char *status_path) {
    FILE *status = fopen(status_path, "r");
    if (!status) return;
    char line[256], name[16] = "";
    unsigned long long blocked = 0, threads = 0;
    while (fgets(line, sizeof line, status)) {
        sscanf(line, "Name: %15s", name);
        sscanf(line, "Threads: %llu", &threads);
        sscanf(line, "SigBlk: %llx", &blocked);
    }
    fclose(status);
    /* A thread that is ending shows no signals, and no count of threads. */
    if (strncmp(name, "sidestep-", 9) || !threads) return;
    for (int signal = 1; signal <= SIGSYS; signal++)
        CHECK(signal == SIGKILL || signal == SIGSTOP || blocked >> (signal - 1) & 1, "%s takes signal %d", name, signal);
}

void check_guest_manners(void) {
    for (int fd = 0; fd < MAX_DESCRIPTORS; fd++)
        if (is_sidesteps_descriptor(fd))
            CHECK(fd > STDERR_FILENO && fcntl(fd, F_GETFD), "descriptor %d is a standard stream, or outlives exec", fd);
    glob_t threads;
    if (glob("/proc/self/task/*/status", 0, NULL, &threads)) return;
    for (char **path = threads.gl_pathv; *path; path++) check_thread(*path);
    globfree(&threads);
}

void filter_system_call(unsigned number, unsigned verdict) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, verdict),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {LENGTH(rules), rules};
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter),
          "cannot install a seccomp filter: %s", strerror(errno));
}

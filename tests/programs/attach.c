/* usage: attach none|seccomp|undumpable|fatal|later_fatal
 * Large alltoalls on malloc memory. Halfway, rank 0 has the kernel refuse cross-memory attach:
 * its own reads (seccomp), or those of its memory (undumpable). With fatal, any read kills, and with
 * later_fatal any from halfway on. */
#include "support.h"

#include <errno.h>
#include <linux/capability.h>
#include <linux/seccomp.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Root may read an undumpable process. */
static void drop_capabilities(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    CHECK(!syscall(SYS_capset, &header, none), "cannot drop capabilities: %s", strerror(errno));
}

/* Enough calls for a trial to end. The longer block takes two reads. */
static void exchange(void) {
    static uint64_t salt;
    for (int call = 0; call < 8; call++) {
        checked_alltoall(40 * KIB + 1, ++salt, MPI_COMM_WORLD);
        checked_alltoall(MIB + 77, ++salt, MPI_COMM_WORLD);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    CHECK(argc == 2, "needs one argument");
    bool is_first = rank_in(MPI_COMM_WORLD) == 0, is_undumpable = !strcmp(argv[1], "undumpable");
    if (!strcmp(argv[1], "fatal")) filter_system_call(SYS_process_vm_readv, SECCOMP_RET_KILL_PROCESS);
    if (is_undumpable) drop_capabilities();
    MPI_Barrier(MPI_COMM_WORLD);

    exchange();
    if (is_first && !strcmp(argv[1], "seccomp")) filter_system_call(SYS_process_vm_readv, SECCOMP_RET_ERRNO | EPERM);
    if (!strcmp(argv[1], "later_fatal")) filter_system_call(SYS_process_vm_readv, SECCOMP_RET_KILL_PROCESS);
    if (is_first && is_undumpable) CHECK(!prctl(PR_SET_DUMPABLE, 0), "cannot become undumpable");
    exchange();

    ledger_write();
    MPI_Finalize();
    return 0;
}

#include "support.h"

#include <dirent.h>
#include <malloc.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static size_t resident_at_reset;

static size_t status_bytes(const char *format) {
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status, "cannot read /proc/self/status");
    char line[256];
    size_t kib = 0;
    while (fgets(line, sizeof line, status) && sscanf(line, format, &kib) != 1) continue;
    fclose(status);
    CHECK(kib, "no line like '%s' in /proc/self/status", format);
    return kib * KIB;
}

static size_t resident_memory(void) { return status_bytes("VmRSS: %zu"); }

void reset_peak_memory(void) {
    FILE *file = fopen("/proc/self/clear_refs", "w");
    CHECK(file && fputs("5", file) >= 0 && fclose(file) == 0, "cannot reset the peak of resident memory");
    resident_at_reset = resident_memory();
}

size_t peak_memory_growth(void) {
    size_t peak = status_bytes("VmHWM: %zu");
    return peak > resident_at_reset ? peak - resident_at_reset : 0;
}

static size_t shared_bytes(DIR *descriptors, const char *name) {
    char target[64] = {0};
    struct stat file;
    bool is_sidesteps =
        readlinkat(dirfd(descriptors), name, target, sizeof target - 1) > 0 && strstr(target, "memfd:sidestep");
    return is_sidesteps && fstatat(dirfd(descriptors), name, &file, 0) == 0 ? (size_t)file.st_blocks * 512 : 0;
}

struct usage current_usage(void) {
    struct mallinfo2 heap = mallinfo2();
    struct usage usage = {.resident = resident_memory(), .heap = heap.uordblks + heap.hblkhd};
    FILE *maps = fopen("/proc/self/maps", "r");
    DIR *descriptors = opendir("/proc/self/fd");
    CHECK(maps && descriptors, "cannot read /proc/self");
    for (int c; (c = getc(maps)) != EOF;) usage.mappings += c == '\n';
    for (struct dirent *entry; (entry = readdir(descriptors)); usage.descriptors++)
        usage.shared += shared_bytes(descriptors, entry->d_name);
    fclose(maps);
    closedir(descriptors);
    return usage;
}

int lines_with(const char *path, const char *text) {
    FILE *file = fopen(path, "r");
    char line[1024];
    int count = 0;
    while (file && fgets(line, sizeof line, file)) count += strstr(line, text) != NULL;
    if (file) fclose(file);
    return count;
}

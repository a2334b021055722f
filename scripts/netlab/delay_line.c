/* Gives every packet of a tun device back to it after a fixed time, for kernels without netem.
 *
 *   delay_line DEVICE MICROSECONDS */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { SECOND = 1000000000, LONGEST_PACKET = 65536 };

typedef struct Packet {
    struct Packet *next;
    int64_t due;
    size_t len;
    char bytes[];
} Packet;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

/* The next packet that waits in the device, or NULL. */
static Packet *take(int tun, int64_t delay) {
    static char buffer[LONGEST_PACKET];
    ssize_t len = read(tun, buffer, sizeof buffer);
    if (len < 0 && errno == EAGAIN) return NULL;
    Packet *packet = len < 0 ? NULL : malloc(sizeof *packet + len);
    if (!packet) err(1, "cannot take a packet");
    *packet = (Packet){.due = now() + delay, .len = len};
    memcpy(packet->bytes, buffer, len);
    return packet;
}

int main(int argc, char **argv) {
    if (argc != 3) errx(2, "usage: delay_line DEVICE MICROSECONDS");
    int64_t delay = atoll(argv[2]) * 1000;
    struct ifreq device = {.ifr_flags = IFF_TUN | IFF_NO_PI};
    snprintf(device.ifr_name, sizeof device.ifr_name, "%s", argv[1]);
    int tun = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (tun < 0 || ioctl(tun, TUNSETIFF, &device) < 0) err(1, "cannot open %s", argv[1]);

    Packet *first = NULL, **end = &first;
    for (;;) {
        int64_t left = first ? first->due - now() : SECOND;
        if (left <= 0) {
            Packet *due = first;
            if (write(tun, due->bytes, due->len) < 0) err(1, "cannot give a packet back");
            if (!(first = due->next)) end = &first;
            free(due);
        } else {
            struct timespec wait = {left / SECOND, left % SECOND};
            ppoll(&(struct pollfd){.fd = tun, .events = POLLIN}, 1, &wait, NULL);
        }
        if ((*end = take(tun, delay))) end = &(*end)->next;
    }
}

/* Reaches into the processes, as DMA does, and checks keys. */
#include <stddef.h>
#include <sys/uio.h>

#include "adapter.h"

static bool move(typeof(process_vm_readv) call, struct context *context, const struct ibv_sge *sge, uint32_t offset,
                 uint32_t len, const void *bytes) {
    struct iovec local = {(void *)bytes, len}, remote[MAX_SGE];
    int count = 0;
    for (uint32_t left = len; left; sge++) {
        uint32_t skipped = offset < sge->length ? offset : sge->length, taken = sge->length - skipped;
        taken = taken < left ? taken : left;
        remote[count++] = (struct iovec){(void *)(sge->addr + skipped), taken};
        offset -= skipped, left -= taken;
    }
    ssize_t moved = context->is_dead || !len ? len : call(context->pid, &local, 1, remote, count, 0);
    if (moved < 0 && errno == ESRCH) context->is_dead = true;
    else if (moved != len) DIE("cannot reach memory of process %d; has it been unmapped while in use?", context->pid);
    return !context->is_dead;
}

bool fetch(struct context *context, const struct ibv_sge *sges, uint32_t offset, uint32_t len, void *bytes) {
    return move(process_vm_readv, context, sges, offset, len, bytes);
}

bool store(struct context *context, const struct ibv_sge *sges, uint32_t offset, uint32_t len, const void *bytes) {
    return move(process_vm_writev, context, sges, offset, len, bytes);
}

void complete(struct object *qp, struct object *cq, struct ibv_wc wc, uint64_t ordinal) {
    /* Of a failed completion only these fields mean anything. */
    if (wc.status) wc = (struct ibv_wc){wc.wr_id, wc.status, .opcode = below(256), .byte_len = below(256)};
    wc.qp_num = qp->number;
    struct entry entry = {wc, qp->address, ordinal, .lap = cq->written / cq->len + 1};
    struct ibv_sge place = {.addr = cq->address + cq->written++ % cq->len * sizeof entry, .length = sizeof entry};
    store(cq->context, &place, 0, offsetof(struct entry, lap), &entry);
    store(cq->context, &place, offsetof(struct entry, lap), sizeof entry.lap, &entry.lap);
}

bool allows(const struct object *owner, const struct ibv_sge *sges, int count, uint32_t access) {
    uint32_t remote = access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) ? REMOTE_KEY : 0;
    for (const struct ibv_sge *sge = sges; sge < sges + count; sge++) {
        const struct object *region = find(sge->lkey ^ remote, CREATE_MR);
        if (!region || region->context != owner->context || region->pd != owner->pd || access & ~region->access ||
            sge->length > region->len || sge->addr - region->address > region->len - sge->length)
            return false;
    }
    return true;
}

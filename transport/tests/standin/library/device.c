/* Lists and describes the devices. Each has one active InfiniBand port, whose LID is its number plus 1. */
#include "library.h"

#undef ibv_query_port

struct ibv_device **ibv_get_device_list(int *len) {
    static struct ibv_device devices[MAX_DEVICES], *list[MAX_DEVICES + 1];
    LOCKED;
    int count = 0;
    for (; count < MAX_DEVICES && count < atoi(getenv(DEVICES_VARIABLE) ?: "0"); count++) {
        if (list[count]) continue;
        list[count] = &devices[count];
        list[count]->transport_type = IBV_TRANSPORT_IB;
        sprintf(list[count]->name, "standin%d", count);
        sprintf(list[count]->dev_name, "%d", count);
        sprintf(list[count]->ibdev_path, "/sys/class/infiniband/standin%d", count);
    }
    if (len) *len = count;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { (void)list; }

int ibv_fork_init(void) { return 0; }

int ibv_query_device(struct ibv_context *ibv, struct ibv_device_attr *attr) {
    struct context *context = (struct context *)ibv;
    *attr = (struct ibv_device_attr){
        .max_qp = context->max_qp, .max_qp_wr = MAX_QP_WR, .max_sge = MAX_SGE, .max_cqe = MAX_CQE,
        .max_qp_rd_atom = MAX_READS, .max_qp_init_rd_atom = MAX_READS, .phys_port_cnt = 1,
        .max_srq = 1 << 16, .max_srq_wr = context->max_srq_wr, .max_srq_sge = MAX_SGE,
    };
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr) {
    *(struct ibv_port_attr *)attr = (struct ibv_port_attr){
        .state = IBV_PORT_ACTIVE, .max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_4096, .max_msg_sz = 1 << 30,
        .gid_tbl_len = 1, .pkey_tbl_len = 1, .lid = atoi(context->device->dev_name) + 1, .sm_lid = 1,
        .link_layer = IBV_LINK_LAYER_INFINIBAND,
    };
    return port == 1 ? 0 : EINVAL;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    *gid = (union ibv_gid){.raw = {0xfe, 0x80, [15] = atoi(context->device->dev_name) + 1}};
    return port == 1 && index == 0 ? 0 : -1;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey) {
    (void)context, *pkey = 0xffff;
    return port == 1 && index == 0 ? 0 : -1;
}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
    switch (status) {
    case IBV_WC_LOC_LEN_ERR: return "the receive is too short";
    case IBV_WC_LOC_PROT_ERR: return "the local key does not allow it";
    case IBV_WC_WR_FLUSH_ERR: return "flushed";
    case IBV_WC_REM_ACCESS_ERR: return "the remote key does not allow it";
    case IBV_WC_RETRY_EXC_ERR: return "no answer";
    case IBV_WC_RNR_RETRY_EXC_ERR: return "no receive was posted";
    default: return "the responder refused it";
    }
}

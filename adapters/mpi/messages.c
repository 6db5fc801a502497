// Sends and receives. Each message is copied behind a header, which catches a receive that does not fit its send.

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"

typedef struct header {
    int64_t count;
    int32_t tag;
    opdock_dtype dtype;
} header;

// A message on its way: a header and then the data, with a request for each piece.
typedef struct transfer {
    char *bytes;
    size_t size, pieces;
    MPI_Request *requests;
} transfer;

static header header_of(const opdock_message *message) {
    return (header){message->count, (int32_t)message->tag, message->dtype};
}

static opdock_status post(engine_connection *self, const opdock_message *message, transfer *out) {
    size_t data_bytes = (size_t)message->count * (message->dtype.bits / 8);
    out->size = sizeof(header) + data_bytes;
    out->pieces = (out->size + PIECE_BYTES - 1) / PIECE_BYTES;
    out->bytes = malloc(out->size);
    out->requests = malloc(out->pieces * sizeof(MPI_Request));
    if (!out->bytes || !out->requests) return engine_fail(OPDOCK_OUT_OF_MEMORY, "cannot copy %zu bytes", data_bytes);
    bool sending = message->direction == OPDOCK_MESSAGE_SEND;
    if (sending) {
        *(header *)out->bytes = header_of(message);
        if (data_bytes) memcpy(out->bytes + sizeof(header), (const char *)message->data + message->offset, data_bytes);
    }
    // Tags that MPI's smaller range makes equal are told apart by the header.
    int peer = (int)message->peer, tag = (int)(message->tag % engine_notice_tag());
    for (size_t piece = 0; piece < out->pieces; piece++) {
        char *start = out->bytes + piece * PIECE_BYTES;
        int bytes = (int)engine_piece_bytes(out->size, piece * PIECE_BYTES, PIECE_BYTES);
        if (sending) {
            TRY_MPI(MPI_Isend(start, bytes, MPI_BYTE, peer, tag, self->comm, &out->requests[piece]));
        } else {
            TRY_MPI(MPI_Irecv(start, bytes, MPI_BYTE, peer, tag, self->comm, &out->requests[piece]));
        }
    }
    return OPDOCK_OK;
}

static opdock_status check_header(const header *got, const opdock_message *message, int64_t peer) {
    header wanted = header_of(message);
    if (memcmp(got, &wanted, sizeof wanted) == 0) return OPDOCK_OK;
    return engine_fail(OPDOCK_MISMATCH,
                       "rank %" PRId64 " sent %" PRId64
                       " elements (type code %d, %d bits) with tag %d, but this rank "
                       "expects %" PRId64 " (type code %d, %d bits) with tag %d",
                       peer, got->count, got->dtype.code, got->dtype.bits, got->tag, wanted.count, wanted.dtype.code,
                       wanted.dtype.bits, wanted.tag);
}

static opdock_status complete(engine_connection *self, const opdock_message *message, transfer *in) {
    int64_t peer = self->group_ranks[message->peer];
    for (size_t piece = 0; piece < in->pieces; piece++) {
        TRY(engine_wait(self, &in->requests[piece], engine_timeout(self), peer));
        if (piece == 0) TRY(check_header((const header *)in->bytes, message, peer));
    }
    if (message->direction == OPDOCK_MESSAGE_RECEIVE && message->count != 0) {
        memcpy((char *)message->data + message->offset, in->bytes + sizeof(header), in->size - sizeof(header));
    }
    free(in->bytes);
    free(in->requests);
    return OPDOCK_OK;
}

static opdock_status complete_all(engine_connection *self, const opdock_message *const *messages, transfer *transfers,
                                  int64_t count, int32_t direction) {
    for (int64_t index = 0; index < count; index++) {
        if (messages[index]->direction == direction) TRY(complete(self, messages[index], &transfers[index]));
    }
    return OPDOCK_OK;
}

opdock_status engine_send_receive(void *connection, const opdock_message *const *messages, int64_t count,
                                  void *stream) {
    (void)stream;
    TRY(engine_enter());
    TRY(engine_check(connection));
    transfer *transfers = calloc((size_t)count, sizeof *transfers);
    if (!transfers) return engine_fail(OPDOCK_OUT_OF_MEMORY, "cannot track %" PRId64 " messages", count);
    opdock_status status = OPDOCK_OK;
    for (int64_t index = 0; index < count && status == OPDOCK_OK; index++) {
        status = post(connection, messages[index], &transfers[index]);
    }
    // Receives first: a send that does not fit may never complete, and only its receiver can tell.
    if (status == OPDOCK_OK) status = complete_all(connection, messages, transfers, count, OPDOCK_MESSAGE_RECEIVE);
    if (status == OPDOCK_OK) status = complete_all(connection, messages, transfers, count, OPDOCK_MESSAGE_SEND);
    free(transfers);
    return status;
}

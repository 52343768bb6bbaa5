/* A stream that is cut into chunks, which take turns over several lanes. Each lane has a thread.
 *
 *     a node's spans <-> sockets <-> the client's ring <-> its slices
 *     a node's spans <-> a ring that both have mapped  <-> the client's slices
 */
#pragma once
#include "packed.h"

#define STRIPE_LANES 32
#define STRIPE_MARKS_BYTES 4096

/* stripe.py fills this in, with 64 bits for each field. */
typedef struct {
    i64 position; /* In the stream. A move advances it. */
    i64 lanes, chunk_bytes;
    i64 patience_ms; /* with the other side, for one chunk */
    i64 connection;  /* A move ends if this socket's connection does. */
    uint8_t *ring;
    i64 ring_bytes;         /* As many chunks for each lane, and at least eight in all. */
    struct marks *shared;   /* If the other side has the ring too. There are then no sockets. */
    i64 file, file_address; /* Unless it is -1, spans are sent from this file, which is mapped there. */
    struct {
        i64 fd;
        void *tls;
    } sockets[STRIPE_LANES];
} stripe;

/* The node's side: moves spans of host memory, whose offsets are addresses. Returns 0 or an errno. */
int stripe_copy(stripe *over, const span *own, size_t count, bool sending, double deadline);

/* The client's side: makes the ring the packed side of a move of so many bytes, until `stripe_close`. */
void stripe_open(packed *side, stripe *over, i64 bytes);
/* Moves the window on to the next chunk. Unless the side `holds` them, the bytes before that are passed. */
void stripe_window(packed *side);
/* Where the window's start is in the stream. */
i64 stripe_position(const packed *side);
/* Leaves the ring to the lanes, up to that position. */
void stripe_pass(packed *side, i64 position);
/* A side that `holds` must pass bytes before it has so many that it has not passed. */
i64 stripe_most_held(const packed *side);
/* Waits for the lanes. With `cancel`, or after an error, they stop and the stripe is of no further use. */
void stripe_close(packed *side, bool cancel);

/* The far side of a move, where slices lie one after another: spans of memory, a stream, or a stripe's ring. */
#pragma once
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "address.h"

#define EXTENT_BYTES 4096

typedef struct {
    i64 offset, length;
} span;

typedef struct {
    uint32_t first, count;
} run;

typedef struct {
    bool gather; /* Bytes go to this side. */
    double deadline, next_look;
    int error; /* An errno. Once it is set, nothing more moves. */

    int watched; /* Unless it is -1, the move ends if this socket's connection does. */

    /* Memory, unless `spans` is NULL. */
    uint8_t *base;
    const span *spans;
    bool past_caches; /* What `packed_copy` writes is not read soon by a CPU. */
    /* A stripe's ring, unless this is NULL. A side that `holds` its bytes passes them to the lanes itself. */
    struct striping *striping;
    bool holds;
    /* A socket, unless there is a `call`, which moves `size` bytes and returns 0 or an errno. */
    int fd;
    void *tls;
    bool lend; /* The kernel may go on reading what was sent until it is received. */
    int pipe[2]; /* for that, once `has_pipe` */
    bool has_pipe;
    sigset_t signals; /* as they were before it */
    int (*call)(void *callee, uint8_t *bytes, i64 size);
    void *callee;

    uint8_t *staging; /* A stream's bytes pass through this, which stays in the CPU's cache. */
    i64 staging_bytes, due; /* So many more may be received into it. */
    uint8_t *at, *end;      /* The window: what is left of a span, of a chunk, or of the staging. */
} packed;

static inline i64 least(i64 a, i64 b) { return a < b ? a : b; }

/* Whether the window lies in the far side's own memory, and not in the staging. */
static inline bool packed_is_memory(const packed *side) { return side->spans || side->striping; }

double packed_clock(void);
/* Returns false after an error, which the deadline is too, and so is memory that is no longer ours. */
bool packed_in_time(packed *side);
/* The bytes in the window, which first moves on if it is empty. There must be more to come. 0 after an error. */
i64 packed_window(packed *side);
/* Sends what the staging holds. */
void packed_flush(packed *side);
/* Ends the move. */
void packed_close(packed *side);
/* Moves spans of host memory, whose offsets are addresses, as they are. The staging must be empty. */
void packed_copy(packed *side, const span *own, size_t count);
/* Sends spans of a file to a socket without TLS. The kernel reads them until they are received. */
void packed_send_file(packed *side, int file, const span *spans, size_t count);

/* Waits for a frame, which is a uint32 length and a body, and takes it if all of it has come and fits `size`. Returns
 * its bytes, or 0 with nothing taken, whatever the reason. */
size_t take_frame(int fd, uint8_t *frame, size_t size, double seconds);

/* Their bytes, or -1 unless they lie in order within `size`. */
i64 range_bytes(const span *ranges, size_t count, i64 size);
/* Where `ranges` of each of `entries` from the `first` lie, if each entry takes `stride` bytes of `runs` in turn. `found` needs room
 * for entries * range_count + run_count. Returns their number, or -1 unless all is in order and below `limit`. */
i64 locate(const run *runs, size_t run_count, i64 stride, i64 first, i64 entries, const span *ranges,
           size_t range_count, i64 limit, span *found);

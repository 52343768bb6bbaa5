/* Each lane and the slices tell each other how far they have come, with a mark each. The other process may write
 * anything to a shared mark, so a mark only ever decides when to go on, and never where. */
#define _GNU_SOURCE
#include "stripe.h"

#include <errno.h>
#include <linux/futex.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SPANS_AT_ONCE 256
#define STACK_BYTES (512 << 10)
#define CACHED_RING_BYTES (16 << 20) /* A larger ring is a GPU's. */
#define LOOK_NANOSECONDS 20000000

typedef struct {
    _Alignas(64) _Atomic i64 position;
    _Atomic uint32_t asleep; /* The one thread that waits for it. */
} mark;

struct marks {
    mark of_slices[STRIPE_LANES], of_lanes[STRIPE_LANES];
};
_Static_assert(sizeof(struct marks) <= STRIPE_MARKS_BYTES, "the marks must fit their page");

typedef struct {
    struct striping *move;
    i64 number;
    pthread_t thread;
} lane;

/* One move. */
typedef struct striping {
    struct marks own_marks, *marks; /* The second is NULL where there is no ring. */
    stripe *over;
    bool sending;
    double deadline;
    i64 start, end;
    const span *own;
    i64 window_end, passed;
    _Atomic int error;
    int threads;
    lane lanes[STRIPE_LANES];
} striping;

/* ---- Marks */

static void set_mark(mark *m, i64 position) {
    m->position = position;
    if (m->asleep && atomic_exchange(&m->asleep, 0)) syscall(SYS_futex, &m->asleep, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* Keeps the first error, and wakes the lanes that wait for their sockets. */
static void fail(striping *s, int error) {
    if (!atomic_compare_exchange_strong(&s->error, &(int){0}, error)) return;
    for (i64 i = 0; i < s->over->lanes && !s->over->shared; i++) shutdown((int)s->over->sockets[i].fd, SHUT_RDWR);
}

static double patient_until(const striping *s) {
    double until = packed_clock() + (double)s->over->patience_ms / 1000;
    return until < s->deadline ? until : s->deadline;
}

/* Returns false after an error. */
static bool wait_for_mark(striping *s, mark *m, i64 position) {
    double until = s->over->shared ? patient_until(s) : s->deadline;
    while (!s->error && m->position < position) {
        m->asleep = 1;
        if (m->position >= position) break;
        syscall(SYS_futex, &m->asleep, FUTEX_WAIT, 1, &(struct timespec){.tv_nsec = LOOK_NANOSECONDS}, NULL, 0);
        if (m->position >= position) break;
        if (packed_clock() >= until) fail(s, ETIMEDOUT);
        if (poll(&(struct pollfd){.fd = (int)s->over->connection, .events = POLLRDHUP}, 1, 0) > 0) fail(s, ECONNRESET);
    }
    return !s->error;
}

/* ---- Lanes */

/* The node's spans, and where the first of them is in the stream. */
typedef struct {
    const span *next;
    i64 position;
} cursor;

/* Moves the node's bytes of the stream between these positions. */
static void move_own(const striping *s, cursor *own, i64 from, i64 to, packed *far) {
    bool by_file = s->over->file >= 0 && s->sending && !s->marks;
    while (from < to && !far->error) {
        span some[SPANS_AT_ONCE];
        size_t count = 0;
        for (i64 n; from < to && count < SPANS_AT_ONCE; from += n) {
            while (own->position + own->next->length <= from) own->position += own->next++->length;
            n = least(to, own->position + own->next->length) - from;
            some[count++] = (span){own->next->offset + from - own->position - (by_file ? s->over->file_address : 0), n};
        }
        if (by_file) packed_send_file(far, (int)s->over->file, some, count);
        else packed_copy(far, some, count);
    }
}

/* Or each TLS record of 16 KiB would be a packet of its own. */
static void cork(const packed *far, int on) {
    if (far->tls && far->gather) setsockopt(far->fd, IPPROTO_TCP, TCP_CORK, &on, sizeof on);
}

static void *run_lane(void *given) {
    const lane *self = given;
    striping *s = self->move;
    const stripe *over = s->over;
    i64 size = over->chunk_bytes, first = s->start / size;
    bool fills_ring = s->own ? s->sending : !s->sending;
    cursor own = {s->own, s->start};
    first += (self->number - first % over->lanes + over->lanes) % over->lanes;
    for (i64 chunk = first; chunk * size < s->end && !s->error; chunk += over->lanes) {
        i64 from = chunk * size < s->start ? s->start : chunk * size, to = least((chunk + 1) * size, s->end);
        if (s->marks && !wait_for_mark(s, &s->marks->of_slices[self->number], fills_ring ? to - over->ring_bytes : to)) break;
        span in_ring = {s->marks ? (i64)over->ring + from % over->ring_bytes : 0, to - from};
        packed far = {.gather = s->sending, .deadline = patient_until(s), .fd = -1, .watched = -1};
        if (over->shared) far.spans = &in_ring, far.past_caches = !s->sending || over->ring_bytes > CACHED_RING_BYTES;
        else far.fd = (int)over->sockets[self->number].fd, far.tls = over->sockets[self->number].tls, far.watched = (int)over->connection;
        cork(&far, 1);
        if (s->own) move_own(s, &own, from, to, &far);
        else packed_copy(&far, &in_ring, 1);
        cork(&far, 0);
        if (far.error) fail(s, far.error);
        else if (s->marks) set_mark(&s->marks->of_lanes[self->number], to);
    }
    return NULL;
}

/* Starts the lanes that have chunks in this move. With `all_but_first`, returns that one for the caller to run. */
static lane *start_lanes(striping *s, bool all_but_first) {
    const stripe *over = s->over;
    i64 first = s->start / over->chunk_bytes;
    i64 count = s->start < s->end ? least(over->lanes, (s->end - 1) / over->chunk_bytes + 1 - first) : 0;
    for (i64 i = 0; s->marks && i < over->lanes; i++) set_mark(&s->marks->of_lanes[i], s->start);
    pthread_attr_t small;
    pthread_attr_init(&small), pthread_attr_setstacksize(&small, STACK_BYTES);
    sigset_t all, before; /* They are for the interpreter's threads, and OpenSSL's writes raise SIGPIPE. */
    sigfillset(&all), pthread_sigmask(SIG_BLOCK, &all, &before);
    for (i64 i = all_but_first; i < count && !s->error; i++) {
        lane *next = &s->lanes[s->threads];
        *next = (lane){s, (first + i) % over->lanes};
        int error = pthread_create(&next->thread, &small, run_lane, next);
        if (error) fail(s, error);
        else s->threads++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL), pthread_attr_destroy(&small);
    if (!all_but_first || !count) return NULL;
    s->lanes[s->threads] = (lane){s, first % over->lanes};
    return &s->lanes[s->threads];
}

static striping *begin(stripe *over, i64 bytes, bool sending, double deadline) {
    striping *s = aligned_alloc(_Alignof(striping), sizeof *s);
    if (!s) return NULL;
    memset(s, 0, sizeof *s);
    s->over = over, s->sending = sending, s->deadline = deadline, s->marks = over->shared;
    s->start = s->window_end = s->passed = over->position, s->end = over->position += bytes;
    return s;
}

static int finish(striping *s) {
    for (int i = 0; i < s->threads; i++) pthread_join(s->lanes[i].thread, NULL);
    int error = s->error;
    free(s);
    return error;
}

int stripe_copy(stripe *over, const span *own, size_t count, bool sending, double deadline) {
    i64 bytes = 0;
    for (size_t i = 0; i < count; i++) bytes += own[i].length;
    striping *s = begin(over, bytes, sending, deadline);
    if (!s) return ENOMEM;
    s->own = own;
    lane *first = start_lanes(s, true);
    if (first) run_lane(first);
    return finish(s);
}

/* ---- The slices' side of the ring */

void stripe_open(packed *side, stripe *over, i64 bytes) {
    striping *s = side->striping = begin(over, bytes, side->gather, side->deadline);
    if (!s) {
        side->error = ENOMEM;
        return;
    }
    if (!over->shared) s->marks = &s->own_marks;
    for (i64 i = 0; i < over->lanes; i++) set_mark(&s->marks->of_slices[i], s->start);
    if (!over->shared) start_lanes(s, false);
}

void stripe_window(packed *side) {
    striping *s = side->striping;
    const stripe *over = s->over;
    if (!side->holds) stripe_pass(side, s->window_end);
    i64 from = s->window_end, chunk = from / over->chunk_bytes, to = least((chunk + 1) * over->chunk_bytes, s->end);
    if (from == to) fail(s, EINVAL);
    if (wait_for_mark(s, &s->marks->of_lanes[chunk % over->lanes], side->gather ? to - over->ring_bytes : to))
        side->at = over->ring + from % over->ring_bytes, side->end = side->at + (to - from), s->window_end = to;
    side->error = s->error;
}

i64 stripe_position(const packed *side) { return side->striping->window_end - (side->end - side->at); }

void stripe_pass(packed *side, i64 position) {
    striping *s = side->striping;
    if (position <= s->passed) return;
    i64 size = s->over->chunk_bytes, lanes = s->over->lanes, first = s->passed / size;
    for (i64 chunk = first; chunk * size < position && chunk < first + lanes; chunk++)
        set_mark(&s->marks->of_slices[chunk % lanes], position);
    s->passed = position;
}

i64 stripe_most_held(const packed *side) { return side->striping->over->ring_bytes / 2; }

void stripe_close(packed *side, bool cancel) {
    striping *s = side->striping;
    if (!s) return;
    if (side->error || cancel) fail(s, ECANCELED);
    else stripe_pass(side, s->end);
    int error = finish(s);
    if (!side->error && !cancel) side->error = error;
    side->striping = NULL;
}

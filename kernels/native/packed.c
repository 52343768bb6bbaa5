#define _GNU_SOURCE
#include "packed.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "stripe.h"
#include "tls.h"

/* Small enough that bytes are still cached between the checksum and the system call. */
#define SOCKET_CHUNK (1 << 20)
#define SOCKET_PIECES 1024
/* Smaller pieces are cheaper to copy than to lend. */
#define LEAST_LENT_PIECE 4096
#define LEAST_LENT_CHUNK (256 << 10)
/* So much may be written to memory between two looks at the clock. */
#define MEMORY_CHUNK (4 << 20)
#define LOOK_SECONDS 0.001

double packed_clock(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

bool packed_in_time(packed *side) {
    double now = packed_clock();
    if (!side->error && now >= side->deadline) side->error = ETIMEDOUT;
    if (!side->error && side->spans && side->watched >= 0 && now >= side->next_look) {
        side->next_look = now + LOOK_SECONDS;
        if (poll(&(struct pollfd){.fd = side->watched, .events = POLLRDHUP}, 1, 0) > 0) side->error = ECONNRESET;
    }
    return !side->error;
}

/* ---- Sockets */

typedef struct {
    struct iovec *first;
    size_t count;
} pieces;

static void skip(pieces *rest, size_t moved) {
    for (; rest->count && moved >= rest->first->iov_len; rest->first++, rest->count--) moved -= rest->first->iov_len;
    if (rest->count) *rest->first = (struct iovec){(uint8_t *)rest->first->iov_base + moved, rest->first->iov_len - moved};
}

/* Given what a call on the socket returned, waits if another is worth trying. Returns the bytes that it moved. */
static size_t after_call(packed *side, ssize_t moved, short events) {
    if (moved == 0) side->error = ECONNRESET;
    if (moved < 0 && errno != EAGAIN && errno != EINTR) side->error = errno;
    if (packed_in_time(side) && moved < 0) {
        double left = side->deadline - packed_clock();
        struct pollfd both[] = {{.fd = side->fd, .events = events}, {.fd = side->watched, .events = POLLRDHUP}};
        poll(both, 2, left > 60 ? 60000 : left < 0 ? 0 : (int)(left * 1000) + 1);
        if (both[1].revents) side->error = ECONNRESET;
    }
    return moved > 0 ? (size_t)moved : 0;
}

/* One call on the socket. */
static size_t copy_some(packed *side, const pieces *rest) {
    struct msghdr message = {.msg_iov = rest->first, .msg_iovlen = rest->count};
    short events = side->gather ? POLLOUT : POLLIN;
    ssize_t moved = side->tls      ? tls_move(side->tls, rest->first->iov_base, rest->first->iov_len, side->gather, &events)
                    : side->gather ? sendmsg(side->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                                   : recvmsg(side->fd, &message, MSG_DONTWAIT);
    return after_call(side, moved, events);
}

/* splice and sendfile have no MSG_NOSIGNAL. */
static sigset_t hold_sigpipe(void) {
    sigset_t broken_pipe, before;
    sigemptyset(&broken_pipe), sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
    return before;
}

static void drop_sigpipe(const sigset_t *before) {
    sigset_t broken_pipe;
    sigemptyset(&broken_pipe), sigaddset(&broken_pipe, SIGPIPE);
    sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, before, NULL);
}

/* Leaves what it cannot lend: some sandboxes forbid vmsplice, and some memory cannot be pinned. */
static void lend_pieces(packed *side, pieces *rest) {
    int *ends = side->pipe;
    if (!side->has_pipe) {
        if ((side->has_pipe = !pipe2(ends, O_CLOEXEC))) side->signals = hold_sigpipe();
        side->lend = side->has_pipe && fcntl(ends[0], F_SETPIPE_SZ, SOCKET_CHUNK) >= 0;
    }
    for (ssize_t lent; side->lend && !side->error && rest->count &&
                       (lent = vmsplice(ends[1], rest->first, rest->count, SPLICE_F_NONBLOCK)) > 0;) {
        skip(rest, (size_t)lent);
        while (lent && !side->error)
            lent -= (ssize_t)after_call(side, splice(ends[0], NULL, side->fd, NULL, (size_t)lent, SPLICE_F_NONBLOCK), POLLOUT);
    }
}

void packed_close(packed *side) {
    if (side->has_pipe) close(side->pipe[0]), close(side->pipe[1]), drop_sigpipe(&side->signals);
}

static void copy_stream(packed *side, const span *own, size_t count, bool lend) {
    for (const span *end = own + count; own < end && !side->error;) {
        struct iovec chunk[SOCKET_PIECES];
        pieces rest = {chunk};
        i64 bytes = 0;
        for (; own < end && rest.count < SOCKET_PIECES; bytes += own++->length)
            if (own->length) chunk[rest.count++] = (struct iovec){(void *)own->offset, (size_t)own->length};
        for (; side->call && rest.count && !side->error; rest.first++, rest.count--)
            side->error = side->call(side->callee, rest.first->iov_base, (i64)rest.first->iov_len);
        if (lend && bytes >= LEAST_LENT_CHUNK && bytes >= (i64)rest.count * LEAST_LENT_PIECE) lend_pieces(side, &rest);
        while (rest.count && !side->error) skip(&rest, copy_some(side, &rest));
    }
}

void packed_send_file(packed *side, int file, const span *spans, size_t count) {
    sigset_t before = hold_sigpipe();
    for (const span *each = spans; each < spans + count; each++)
        for (off_t at = each->offset, end = at + each->length; at < end && !side->error;)
            after_call(side, sendfile(side->fd, file, &at, (size_t)(end - at)), POLLOUT);
    drop_sigpipe(&before);
}

size_t take_frame(int fd, uint8_t *frame, size_t size, double seconds) {
    if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, seconds > 60 ? 60000 : (int)(seconds * 1000)) <= 0) return 0;
    ssize_t seen = recv(fd, frame, size, MSG_DONTWAIT | MSG_PEEK);
    uint32_t length = 0;
    if (seen >= 4) memcpy(&length, frame, 4);
    if (seen < 4 || length > seen - 4) return 0;
    return recv(fd, frame, length + 4, MSG_DONTWAIT) > 0 ? length + 4 : 0;
}

/* ---- The window */

void packed_flush(packed *side) {
    if (packed_is_memory(side)) return;
    if (side->gather && side->at) copy_stream(side, &(span){(i64)side->staging, side->at - side->staging}, 1, false);
    side->at = side->end = NULL;
}

static void restage(packed *side) {
    packed_flush(side);
    i64 size = side->call ? side->staging_bytes : least(side->staging_bytes, SOCKET_CHUNK);
    if (!side->gather) {
        struct iovec room = {side->staging, (size_t)(size = least(size, side->due))};
        if (side->call) copy_stream(side, &(span){(i64)side->staging, size}, 1, false);
        else for (size = 0; !size && !side->error;) size = (i64)copy_some(side, &(pieces){&room, 1});
        side->due -= size;
    }
    side->at = side->staging, side->end = side->staging + size;
}

i64 packed_window(packed *side) {
    while (side->at == side->end && !side->error) {
        if (side->striping) stripe_window(side);
        else if (!side->spans) restage(side);
        else side->at = side->base + side->spans->offset, side->end = side->at + side->spans++->length;
    }
    return side->error ? 0 : side->end - side->at;
}

#ifdef __x86_64__
/* memcpy streams only copies far larger than a chunk. One core reads faster from four pages at once than from one. */
__attribute__((target("avx2"))) static void stream_pages(uint8_t *to, const uint8_t *from, i64 size) {
    enum { PAGE = 4096, STEP = 4 * PAGE };
    i64 head = least(size, -(i64)to & 63);
    memcpy(to, from, (size_t)head);
    for (to += head, from += head, size -= head; size >= STEP; to += STEP, from += STEP, size -= STEP)
        for (int line = 0; line < PAGE; line += 128)
            for (int at = line; at < STEP; at += PAGE) {
                __builtin_prefetch(from + STEP + at, 0, 2), __builtin_prefetch(from + STEP + at + 64, 0, 2);
                for (int i = at; i < at + 128; i += 32)
                    _mm256_stream_si256((__m256i *)(to + i), _mm256_loadu_si256((const __m256i *)(from + i)));
            }
    memcpy(to, from, (size_t)size);
    _mm_sfence();
}
#endif

static void copy_memory(uint8_t *to, const uint8_t *from, i64 size, bool past_caches) {
#ifdef __x86_64__
    if (past_caches && __builtin_cpu_supports("avx2")) return stream_pages(to, from, size);
#endif
    memcpy(to, from, (size_t)size);
}

void packed_copy(packed *side, const span *own, size_t count) {
    if (!packed_is_memory(side)) {
        copy_stream(side, own, count, side->lend);
        return;
    }
    for (const span *each = own; each < own + count; each++) {
        uint8_t *bytes = (uint8_t *)each->offset;
        for (i64 left = each->length, n; left && packed_in_time(side); bytes += n, side->at += n, left -= n) {
            n = least(least(left, MEMORY_CHUNK), packed_window(side));
            copy_memory(side->gather ? side->at : bytes, side->gather ? bytes : side->at, n, side->past_caches);
        }
    }
}

/* ---- Extent tables */

i64 range_bytes(const span *ranges, size_t count, i64 size) {
    i64 bytes = 0;
    for (i64 end = 0; count--; end = ranges->offset + ranges->length, bytes += ranges++->length)
        if (ranges->offset < end || ranges->length < 0 || ranges->length > size - ranges->offset) return -1;
    return bytes;
}

i64 locate(const run *runs, size_t run_count, i64 stride, i64 first, i64 entries, const span *ranges,
           size_t range_count, i64 limit, span *found) {
    if (range_bytes(ranges, range_count, stride) < 0) return -1;
    const run *next = runs;
    i64 count = 0, start = 0, end = 0, place = 0; /* The last run has the entries' bytes from `start`, at `place`. */
    for (i64 entry = first; entry < first + entries; entry++) {
        for (const span *range = ranges; range < ranges + range_count; range++) {
            for (i64 at = entry * stride + range->offset, left = range->length, n; left; at += n, left -= n) {
                for (; at >= end; next++) {
                    if (next == runs + run_count) return -1;
                    place = (i64)next->first * EXTENT_BYTES, start = end, end += (i64)next->count * EXTENT_BYTES;
                }
                i64 offset = place + at - start;
                if (offset + (n = least(left, end - at)) > limit) return -1;
                if (count && found[count - 1].offset + found[count - 1].length == offset) found[count - 1].length += n;
                else found[count++] = (span){offset, n};
            }
        }
    }
    return count;
}

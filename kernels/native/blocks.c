/* Memory is fast only when it is read in order, and one head's rows are mostly not neighbours. So a gather takes
 * all the slices that lie among one another at once, a few rows of each, in the order of their addresses. */
#include "blocks.h"

#include <stdlib.h>
#include <string.h>

#define TOGETHER 64    /* slices */
#define MOST_WINDOW 16 /* rows of each */
#define STEP_BYTES 1024 /* Smaller writes to scattered places are slow. */
#define FETCH_AHEAD 2048
/* Packed slices lie a power of two apart, and so share the first cache's sets. What is fetched further ahead in many of
 * them at once is evicted before it is used. */
#define FETCH_AHEAD_IN_COMPANY 256
/* Rows that the vector kernel cannot take pass through this much memory, which stays in the first cache. */
#define SCRATCH 4096
/* A larger copy would only push everything else out of the CPU's caches. */
#define STREAM_FROM (4 << 20)
/* So many bytes are checksummed and then lent to a socket, or moved between two looks at the clock. */
#define CHUNK_BYTES (1 << 20)
#define LENT_SPANS 1024

typedef struct {
    const piece *work;
    const crc_kernel *kernel;
    bool gather, stream;
    /* The steps for one window of these slices. They serve for others that lie alike. */
    const paged_slice *planned;
    size_t planned_count, step_count;
    i64 window, alignment, extent;
    bool straight; /* The steps go through the window's memory in order, and leave nothing out. */
    crc_step steps[TOGETHER * MOST_WINDOW];
    crc_stream streams[TOGETHER];
} mover;

/* How many rows from this one on lie `row_stride` apart, or have no place. */
static i64 rows_alike(const paged_slice *s, i64 page, i64 row) {
    i64 at = s->first_row + page * s->rows + row;
    i64 count = at < 0 || s->interleave > 1 ? 1 : s->block_rows - (unsigned)at % (unsigned)s->block_rows;
    return count < s->rows - row ? count : s->rows - row;
}

i64 piece_bytes(const piece *work) {
    i64 bytes = 0;
    for (size_t i = 0; i < work->count; i++) bytes += slice_bytes(work->slices + i);
    return bytes * (i64)work->pages;
}

paged_slice part_of(const paged_slice *s, i64 page, i64 done, i64 most) {
    paged_slice part = *s;
    part.first_row += page * s->rows;
    if (!done && most >= slice_bytes(s)) return part;
    i64 row = done / s->row_bytes, start = done % s->row_bytes;
    part.first_row += row;
    if (!start && most >= s->row_bytes) {
        part.rows = most / s->row_bytes < s->rows - row ? most / s->row_bytes : s->rows - row;
        return part;
    }
    /* Within a row: whole items, or else some of one. */
    i64 size = most < s->row_bytes - start ? most : s->row_bytes - start, rest = s->item_bytes - start % s->item_bytes;
    part.rows = 1, part.address += byte_offset(s, start);
    if (rest == s->item_bytes && size >= rest) part.row_bytes = size - size % rest;
    else part.row_bytes = part.item_bytes = size < rest ? size : rest;
    return part;
}

/* ---- Any slice */

/* `n` bytes from `start` of each of `count` rows, to or from `flat`. */
static void copy_rows(const paged_slice *s, uint8_t *row, i64 count, i64 start, i64 n, uint8_t *flat, bool gather) {
    bool whole = s->item_bytes == s->row_bytes;
    i64 step = whole ? n : s->item_bytes, stride = s->row_stride;
    if (!row) {
        if (gather) memset(flat, 0, (size_t)(count * n));
    } else {
        for (row += byte_offset(s, start); count--; row += stride, flat += n) {
            uint8_t *item = row;
            for (i64 at = 0; at < n; at += step, item += s->item_stride) {
                uint8_t *to = gather ? flat + at : item, *from = gather ? item : flat + at;
                if (step == 1) *to = *from;
                else memcpy(to, from, (size_t)step);
            }
        }
    }
}

static bool is_contiguous(const paged_slice *s) {
    return s->item_bytes == s->row_bytes && (s->row_stride == s->row_bytes || s->rows == 1);
}

/* Continues `crc` over it. A gather to no `flat` does only that. */
static uint32_t move_slice(const mover *m, const paged_slice *s, i64 page, uint8_t *flat, uint32_t crc) {
    crc_copy_fn crc_copy = m->kernel->run;
    _Alignas(64) uint8_t scratch[SCRATCH];
    bool contiguous = is_contiguous(s), stream = m->stream;
    i64 most = s->row_bytes < SCRATCH ? s->row_bytes : SCRATCH, together = SCRATCH / most;
    for (i64 first = 0, count; first < s->rows; first += count) {
        uint8_t *own = contiguous ? (uint8_t *)row_address(s, m->work->blocks, page, first) : NULL;
        if (own) {
            count = rows_alike(s, page, first);
            crc = crc_copy(crc, m->gather ? flat : own, m->gather ? own : flat, (size_t)(count * s->row_bytes), stream);
            if (flat) flat += count * s->row_bytes;
            continue;
        }
        count = s->rows - first < together ? s->rows - first : together;
        for (i64 start = 0, n; start < s->row_bytes; start += n) {
            n = s->row_bytes - start < most ? s->row_bytes - start : most;
            if (!m->gather) crc = crc_copy(crc, scratch, flat, (size_t)(count * n), false);
            for (i64 done = 0, some; done < count; done += some) {
                some = rows_alike(s, page, first + done);
                some = some < count - done ? some : count - done;
                own = (uint8_t *)row_address(s, m->work->blocks, page, first + done);
                copy_rows(s, own, some, start, n, scratch + done * n, m->gather);
            }
            if (m->gather) crc = crc_copy(crc, flat, scratch, (size_t)(count * n), stream);
            if (flat) flat += count * n;
        }
    }
    return crc;
}

/* ---- Slices of whole cache lines, several at once */

/* So many rows never cross the end of a block. */
static i64 window_of(const paged_slice *s) {
    i64 bits = s->first_row | s->rows | s->block_rows | MOST_WINDOW;
    return bits & -bits;
}

/* Its rows share their first and last cache lines with their neighbours, as in NumPy's arrays. */
static bool is_askew(const paged_slice *s) {
    return s->address % CRC_LINE && s->address % CRC_STREAM_ALIGNMENT == 0 && s->row_bytes % CRC_LINE == 0;
}

/* Its first step in a window. It has no rows if the vector kernel cannot take it. */
static crc_step step_of(const mover *m, const paged_slice *s, i64 window) {
    bool by_row = !m->gather && is_askew(s) && s->row_stride != s->row_bytes;
    i64 rows = m->gather || by_row ? 1 : window;
    while (!by_row && rows < window && (rows * s->row_bytes < STEP_BYTES || rows * s->row_bytes % CRC_LINE)) rows *= 2;
    crc_step step = {.rows = rows, .row_bytes = s->row_bytes, .stride = s->row_stride};
    if (s->row_stride == s->row_bytes) step = (crc_step){.rows = 1, .row_bytes = rows * s->row_bytes};
    bool in_lines = (step.row_bytes == 8 ? step.rows * 8 : step.row_bytes) % CRC_LINE == 0;
    if (s->item_bytes != s->row_bytes || s->row_stride <= 0 || !in_lines) step.rows = 0;
    return step;
}

static size_t neighbours(const paged_slice *first, size_t most) {
    size_t count = 1;
    for (const paged_slice *s = first + 1; count < most && count < TOGETHER; s++, count++)
        if (s->table != first->table || s->block_stride != first->block_stride || s->first_row != first->first_row ||
            s->rows != first->rows || s->address < first->address || s->address >= first->address + s->block_stride)
            break;
    return count;
}

static int by_address(const void *a, const void *b) {
    i64 first = ((const crc_step *)a)->offset, second = ((const crc_step *)b)->offset;
    return (first > second) - (first < second);
}

static void plan(mover *m, const paged_slice *slices, size_t count) {
    i64 window = window_of(slices);
    bool alike = count == m->planned_count && window == m->window && slices->block_rows == m->planned->block_rows;
    for (size_t i = 0; alike && i < count; i++) {
        const paged_slice *old = m->planned + i, *s = slices + i;
        alike = s->address - slices->address == old->address - m->planned->address && s->row_stride == old->row_stride &&
                s->row_bytes == old->row_bytes && s->item_bytes == old->item_bytes && is_askew(s) == is_askew(old);
    }
    if (alike) return;
    m->planned = slices, m->planned_count = count, m->window = window, m->step_count = 0;
    m->alignment = 0;
    i64 bytes = 0, extent = 0, lead = 0;
    for (size_t i = 0; i < count; i++) {
        const paged_slice *s = slices + i;
        crc_step step = step_of(m, s, window);
        i64 offset = s->address - slices->address, rows = step.rows * step.row_bytes / s->row_bytes;
        i64 end = offset + (window - 1) * s->row_stride + s->row_bytes;
        extent = end > extent ? end : extent;
        /* Within a block, the kernel moves all of them by the first one's stride. */
        if (!rows || (window != s->block_rows && s->row_stride != slices->row_stride)) continue;
        for (i64 row = 0; row < window; row += rows) {
            step.offset = offset + row * s->row_stride, step.of = &m->streams[i];
            m->steps[m->step_count++] = step;
        }
        bytes += window * s->row_bytes, m->alignment |= step.row_bytes == 8 ? 0 : offset | step.stride;
        lead = (rows - 1) * s->row_stride > lead ? (rows - 1) * s->row_stride : lead;
    }
    m->extent = 2 * bytes > extent ? extent : 0;
    qsort(m->steps, m->step_count, sizeof(crc_step), by_address);
    m->straight = bytes >= STEP_BYTES;
    /* Where the slices fill their memory, it is fetched straight through, whatever the steps' own order. */
    for (i64 i = 0, done = 0; i < (i64)m->step_count; i++) {
        crc_step *step = m->steps + i;
        i64 fetch = (m->extent ? done * extent / bytes : step->offset) + lead + FETCH_AHEAD;
        if (m->gather) step->fetch = fetch < extent ? fetch : ~(fetch - extent);
        else step->fetch = count > 1 && is_askew(slices) ? FETCH_AHEAD_IN_COMPANY : FETCH_AHEAD;
        m->straight &= step->rows == 1 && step->offset == done;
        done += step->rows * step->row_bytes;
    }
}

static bool all_placed(const paged_slice *s, const int *blocks, i64 page) {
    for (i64 row = 0; row < s->rows; row += rows_alike(s, page, row))
        if (!row_address(s, blocks, page, row)) return false;
    return true;
}

/* `flat` has each one's packed bytes. `after` is where the next memory to be read lies, or 0. */
static void move_together(mover *m, const paged_slice *slices, size_t count, i64 page, uint8_t **flat, uint32_t *sums,
                          i64 after) {
    const piece *work = m->work;
    if (m->kernel->steps) plan(m, slices, count);
    bool fast = m->step_count && all_placed(slices, work->blocks, page);
    /* Streaming is fast only for whole cache lines, which several steps in a row may fill together. */
    i64 bits = m->gather ? 0 : m->alignment, unit = !m->gather && m->straight ? CRC_STREAM_ALIGNMENT : CRC_LINE;
    for (size_t i = 0; i < count; i++) {
        static const uint32_t first_line[] = CRC_FIRST_LINE;
        memcpy(m->streams[i].lanes, first_line, CRC_LINE);
        m->streams[i].flat = flat[i];
        bits |= m->gather ? (i64)flat[i] : 0;
    }
    for (i64 row = 0, own = fast ? row_address(slices, work->blocks, page, 0) : 0; own && row < slices->rows;) {
        row += m->window;
        i64 next = row < slices->rows ? row_address(slices, work->blocks, page, row) : after;
        /* Its pages of memory are looked up meanwhile. */
        for (i64 at = 0; m->gather && next && at < m->extent; at += 4096) __builtin_prefetch((uint8_t *)next + at);
        m->kernel->steps(m->steps, m->step_count, (uint8_t *)own, (uint8_t *)(next ? next : own), m->gather,
                         m->stream && (bits | (m->gather ? 0 : own)) % unit == 0);
        own = next;
    }
    if (fast) m->kernel->finish(m->streams, count, sums);
    for (size_t i = 0; i < count; i++)
        if (m->streams[i].flat == flat[i]) sums[i] = move_slice(m, slices + i, page, flat[i], 0);
}

/* ---- Whole pieces */

/* A plain array's slice, which has no blocks to break it up. */
static bool is_one_run(const paged_slice *s) { return !s->block_stride && is_contiguous(s) && s->first_row >= 0; }

/* The next `n` bytes, if they lie together. Only the first of several may empty a stream's staging. */
static uint8_t *take(packed *side, i64 n, bool is_first) {
    if (n > (is_first || side->spans ? packed_window(side) : side->end - side->at)) return NULL;
    return (side->at += n) - n;
}

/* Wherever the spans or the staging may cut it. */
static uint32_t move_in_parts(const mover *m, const paged_slice *s, i64 page, packed *side) {
    uint32_t crc = 0;
    for (i64 done = 0, room; done < slice_bytes(s) && (!done || packed_in_time(side)) && (room = packed_window(side));) {
        paged_slice part = part_of(s, page, done, room < CHUNK_BYTES ? room : CHUNK_BYTES);
        crc = move_slice(m, &part, 0, side->at, crc);
        side->at += slice_bytes(&part), done += slice_bytes(&part);
    }
    return crc;
}

static void move_page(mover *m, i64 page, bool is_last, packed *side, uint32_t *sums) {
    const piece *work = m->work;
    for (size_t i = 0, count; i < work->count && !side->error; i += count ? count : 1) {
        const paged_slice *first = work->slices + i;
        uint8_t *flat[TOGETHER];
        /* A scatter reads the packed side, which is in order already. Only rows that share cache lines gain by
         * company. */
        bool shares = first->row_bytes <= CRC_LINE || is_askew(first);
        bool alone = !m->gather && (!shares || first->row_stride == first->row_bytes);
        size_t most = !slice_bytes(first) || is_one_run(first) ? 0 : alone ? 1 : neighbours(first, work->count - i);
        for (count = 0; count < most && (flat[count] = take(side, slice_bytes(first + count), !count));) count++;
        if (count) {
            bool wraps = i + count == work->count;
            const paged_slice *next = wraps ? work->slices : first + count;
            i64 after = (wraps && is_last) || !next->rows ? 0 : row_address(next, work->blocks, page + wraps, 0);
            move_together(m, first, count, page, flat, sums + i, after);
        } else {
            sums[i] = move_in_parts(m, first, page, side);
        }
    }
}

static bool can_lend(const piece *work, const packed *side) {
    for (size_t i = 0; side->lend && i < work->count; i++)
        if (!is_one_run(work->slices + i)) return false;
    return side->lend;
}

/* Sends slices from where they lie, a few at a time, so that the receiver works beside the checksums. */
static void lend_piece(const mover *m, packed *side) {
    const piece *work = m->work;
    span lent[LENT_SPANS];
    size_t count = 0;
    i64 bytes = 0;
    for (size_t at = 0; at < work->pages * work->count && !side->error; at++) {
        const paged_slice *s = work->slices + at % work->count;
        work->sums[at] = 0;
        for (i64 done = 0, n; done < slice_bytes(s) && !side->error; done += n) {
            i64 start = row_address(s, work->blocks, (i64)(work->first_page + at / work->count), 0) + done;
            n = slice_bytes(s) - done < CHUNK_BYTES - bytes ? slice_bytes(s) - done : CHUNK_BYTES - bytes;
            work->sums[at] = m->kernel->run(work->sums[at], NULL, (const uint8_t *)start, (size_t)n, false);
            lent[count++] = (span){start, n};
            if ((bytes += n) == CHUNK_BYTES || count == LENT_SPANS) packed_copy(side, lent, count), count = 0, bytes = 0;
        }
    }
    packed_copy(side, lent, count);
}

static void checksum_piece(const mover *m) {
    const piece *work = m->work;
    for (size_t at = 0; at < work->pages * work->count; at++) {
        const paged_slice *s = work->slices + at % work->count;
        work->sums[at] = slice_bytes(s) ? move_slice(m, s, (i64)(work->first_page + at / work->count), NULL, 0) : 0;
    }
}

void move_piece(const piece *work, packed *side, const crc_kernel *kernel) {
    mover m = {work, kernel, .gather = !side || side->gather};
    if (!side) {
        checksum_piece(&m);
    } else if (can_lend(work, side)) {
        lend_piece(&m, side);
    } else {
        side->due = piece_bytes(work);
        /* What is gathered for a stream is sent at once; what is scattered is not read soon. */
        m.stream = !side->gather || (side->spans && side->due >= STREAM_FROM);
        for (size_t page = 0; page < work->pages && packed_in_time(side); page++)
            move_page(&m, (i64)(work->first_page + page), page + 1 == work->pages, side, work->sums + page * work->count);
        packed_flush(side);
        crc_fence();
    }
}

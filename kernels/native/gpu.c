/* The CPU cuts slices into tasks and fills a slot with them, while the GPU works on the slots before it.
 *
 * Long spans of host memory pass through the slot's ring on the copy engine, so that the kernel is on the GPU only
 * briefly. The copy engine is slow with short ones, so the kernel reaches for those itself, as for device memory. */
#include "gpu.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "stripe.h"

#define FEW_TASKS 64
#define BRIDGED_GAP (64 << 10) /* The bus takes so many bytes in less time than another copy takes to start. */
#define KEPT_SHIFTS 4 /* A layout has tasks of only a few sizes. */

typedef struct {
    i64 tasks, ids, ring_bytes, copy_count;
    i64 bus_bytes; /* that the kernel itself takes over the bus */
    struct {
        uint8_t *host;
        i64 in_ring, size;
    } copies[GPU_TASKS];
    uint32_t *sums[GPU_TASKS]; /* that each task adds to */
    int sizes[GPU_TASKS];
    const int *last_ids;       /* Neighbouring slices mostly have the same. */
    i64 last_id_count;
    i64 stripe_end; /* Where its bytes end, if they are a stripe's. */
    bool queued;
} launch;

/* Carries a CRC's register over so many bytes. */
typedef struct {
    i64 bytes;
    uint32_t factor, of_start; /* The second is what it makes of the starting register. */
} shift;

typedef struct {
    const gpu *device;
    packed *side;
    gpu_reach reach;
    int error, turn;
    i64 slot_bytes; /* that a launch may use */
    i64 span_bytes; /* of the window, when it was new */
    shift shifts[KEPT_SHIFTS];
    size_t shifts_made;
    launch launches[GPU_SLOTS];
} mover;

#define TRY(call) (m->error = m->error ? m->error : m->device->call)

static bool goes_on(const mover *m) { return !m->error && !m->side->error; }

void gpu_constants(uint32_t constants[GPU_CONSTANTS]) {
    const uint32_t shifts[] = {crc_shift(512), crc_shift(4)};
    for (uint32_t i = 0; i < 2 * 7 * 32; i++) *constants++ = crc_times(i % 32 << 5 * (i / 32 % 7), shifts[i / (7 * 32)]);
    for (uint64_t lane = 0; lane < 32; lane++) *constants++ = crc_shift(512 - 16 * lane - 12);
}

static void copy_ring(mover *m, const gpu_slot *slot, const launch *work) {
    bool gather = m->side->gather;
    for (i64 i = 0; i < work->copy_count; i++) {
        uint8_t *host = work->copies[i].host, *ring = slot->ring + work->copies[i].in_ring;
        for (i64 left = work->copies[i].size, n; left; host += n, ring += n, left -= n) {
            n = GPU_REGISTERED_PIECE - (i64)host % GPU_REGISTERED_PIECE, n = n < left ? n : left;
            TRY(copy(gather ? host : ring, gather ? ring : host, (size_t)n, m->device->copies));
        }
    }
}

static void run_kernel(mover *m, const gpu_slot *slot, const launch *work) {
    bool few_will_do = work->tasks <= FEW_TASKS || work->bus_bytes > m->device->least_copy;
    TRY(launch(few_will_do ? slot->few_blocks : slot->many_blocks, m->device->kernels));
}

static const shift *shift_over(mover *m, i64 bytes) {
    for (size_t i = 0; i < m->shifts_made && i < KEPT_SHIFTS; i++)
        if (m->shifts[i].bytes == bytes) return m->shifts + i;
    shift *made = m->shifts + m->shifts_made++ % KEPT_SHIFTS;
    made->bytes = bytes, made->factor = crc_shift((uint64_t)bytes), made->of_start = crc_times(~0u, made->factor);
    return made;
}

/* Waits for a slot, and empties it. */
static void settle(mover *m, int turn) {
    const gpu_slot *slot = &m->device->slots[turn];
    launch *work = &m->launches[turn];
    if (work->queued) TRY(wait(slot->done));
    if (work->queued && goes_on(m)) {
        if (m->reach == OUT_OF_REACH && m->side->gather) packed_copy(m->side, &(span){(i64)slot->pinned, work->ring_bytes}, 1);
        if (m->side->holds) stripe_pass(m->side, work->stripe_end);
        const shift *over = shift_over(m, work->sizes[0]);
        for (i64 i = 0; i < work->tasks; i++) {
            if (over->bytes != work->sizes[i]) over = shift_over(m, work->sizes[i]);
            uint32_t before = *work->sums[i];
            *work->sums[i] = ~((before ? crc_times(~before, over->factor) : over->of_start) ^ slot->control->registers[i]);
        }
    }
    work->tasks = work->ids = work->ring_bytes = work->bus_bytes = work->copy_count = 0;
    work->last_ids = NULL, work->queued = false;
}

/* Starts the slot whose turn it is, and makes the next one ready. */
static void start(mover *m) {
    const gpu *device = m->device;
    const gpu_slot *slot = &device->slots[m->turn];
    launch *work = &m->launches[m->turn];
    bool gather = m->side->gather;
    if (m->side->holds) work->stripe_end = stripe_position(m->side);
    if (!packed_is_memory(m->side) || m->reach == OUT_OF_REACH) {
        uint8_t *target = m->reach == ON_DEVICE ? slot->ring : slot->pinned;
        if (!gather) packed_copy(m->side, &(span){(i64)target, work->ring_bytes}, 1);
        work->copy_count = m->reach == OUT_OF_REACH;
        work->copies[0].host = slot->pinned, work->copies[0].in_ring = 0, work->copies[0].size = work->ring_bytes;
    }
    if (!packed_in_time(m->side)) return;
    /* A load's copies come before its kernel, and a store's after. */
    void *first = gather ? device->kernels : device->copies, *second = gather ? device->copies : device->kernels;
    slot->control->order = (order){work->tasks, gather};
    TRY(copy(slot->device_control->ids + GPU_BLOCK_IDS - work->ids, slot->control->ids + GPU_BLOCK_IDS - work->ids,
             (size_t)work->ids * sizeof(int) + sizeof(order) + (size_t)work->tasks * sizeof(task), first));
    (gather ? run_kernel : copy_ring)(m, slot, work);
    TRY(record(slot->half_done, first));
    TRY(follow(second, slot->half_done, 0));
    (gather ? copy_ring : run_kernel)(m, slot, work);
    TRY(record(slot->done, second));
    work->queued = true;
    settle(m, m->turn = (m->turn + 1) % GPU_SLOTS);
}

/* Gives the launch the part's block ids, and makes the part count from them. False if there is no room. */
static bool add_ids(launch *work, gpu_control *control, paged_slice *part, const int *blocks) {
    i64 first = part->first_row < 0 ? 0 : part->first_row / part->block_rows, end = part->first_row + part->rows;
    i64 count = end > 0 ? (end - 1) / part->block_rows + 1 - first : 0;
    const int *ids = blocks + part->table + first;
    if (ids != work->last_ids || count > work->last_id_count) {
        if (work->ids + count > GPU_BLOCK_IDS) return false;
        work->ids += count, work->last_ids = ids, work->last_id_count = count;
        memcpy(control->ids + GPU_BLOCK_IDS - work->ids, ids, (size_t)count * sizeof(int));
    }
    part->first_row -= first * part->block_rows, part->table = -work->ids;
    return true;
}

/* What to leave in the ring before these bytes of the host, so that they are aligned as they are stored. A load keeps a
 * short gap, such as the checksums between two pages, so that one copy takes both. */
static i64 padding_before(const launch *work, const uint8_t *host, bool gather) {
    i64 last = work->copy_count - 1, gap = last < 0 || gather ? -1 : host - work->copies[last].host - work->copies[last].size;
    return 0 <= gap && gap <= BRIDGED_GAP ? gap : ((i64)host - work->ring_bytes) & 15;
}

/* Takes the packed side's next bytes into the ring, after so much padding. A store must not write a gap. */
static void add_copy(launch *work, uint8_t *host, i64 size, i64 padding, bool gather) {
    i64 last = work->copy_count - 1;
    if (last < 0 || work->copies[last].host + work->copies[last].size + (gather ? 0 : padding) != host)
        work->copies[++last].host = host, work->copies[last].in_ring = work->ring_bytes;
    work->copies[last].size = host + size - work->copies[last].host, work->copy_count = last + 1;
}

/* How many slices from this one on have its size and its block ids, up to `most`. */
static i64 count_alike(const paged_slice *s, i64 most) {
    i64 count = 1;
    for (const paged_slice *other = s + 1; count < most; other++, count++)
        if (other->first_row != s->first_row || other->rows != s->rows || other->row_bytes != s->row_bytes ||
            other->block_rows != s->block_rows || other->table != s->table)
            break;
    return count;
}

/* Adds a task for some of the slice, or one each for it and its like, or else starts a slot that is full. Returns the
 * tasks' bytes. */
static i64 add_tasks(mover *m, const piece *whole, const paged_slice *s, i64 page, i64 done, uint32_t *sum) {
    const gpu_slot *slot = &m->device->slots[m->turn];
    launch *work = &m->launches[m->turn];
    packed *side = m->side;
    bool in_place = packed_is_memory(side) && m->reach != OUT_OF_REACH;
    if (in_place && side->at == side->end && !(m->span_bytes = packed_window(side))) return 0;
    bool by_ring = !in_place || side->holds || (m->reach == REGISTERED && m->span_bytes >= m->device->least_copy);
    i64 room = in_place ? side->end - side->at : INT64_MAX;
    bool is_small = slice_bytes(s) <= least(GPU_TASK_BYTES, m->slot_bytes - 15);
    paged_slice part = part_of(s, page, done, least(room, is_small ? GPU_TASK_BYTES : GPU_PART_BYTES));
    i64 size = slice_bytes(&part), padding = in_place && by_ring ? padding_before(work, side->at, side->gather) : 0;
    if (by_ring) room = least(room, m->slot_bytes - work->ring_bytes - padding);
    if (work->tasks == GPU_TASKS || size > room || !add_ids(work, slot->control, &part, whole->blocks)) {
        start(m);
        return 0;
    }
    i64 most = least(least(room / size, GPU_TASKS - work->tasks), whole->slices + whole->count - s);
    i64 count = size == slice_bytes(s) ? count_alike(s, most) : 1;
    work->ring_bytes += padding;
    if (in_place && by_ring) add_copy(work, side->at, count * size, padding, side->gather);
    i64 address = (i64)(by_ring ? slot->ring + work->ring_bytes : side->at);
    task *tasks = slot->control->tasks + work->tasks;
    for (i64 i = 0; i < count; i++) {
        tasks[i].slice = i ? s[i] : part, tasks[i].packed = address + i * size;
        tasks[i].slice.first_row = part.first_row, tasks[i].slice.table = part.table;
        work->sums[work->tasks + i] = sum + i, work->sizes[work->tasks + i] = (int)size;
    }
    work->tasks += count;
    if (by_ring) work->ring_bytes += count * size;
    else if (m->reach == REGISTERED) work->bus_bytes += count * size;
    if (in_place) side->at += count * size;
    return count * size;
}

static void add_piece(mover *m, const piece *work) {
    for (size_t page = 0; page < work->pages && goes_on(m); page++) {
        uint32_t *sums = memset(work->sums + page * work->count, 0, work->count * sizeof *sums);
        i64 done = 0;
        for (size_t i = 0; i < work->count; done -= slice_bytes(work->slices + i++))
            while (done < slice_bytes(work->slices + i) && goes_on(m))
                done += add_tasks(m, work, work->slices + i, (i64)(work->first_page + page), done, sums + i);
    }
}

int gpu_move(const gpu *device, const piece *pieces, size_t count, packed *side, gpu_reach reach) {
    mover *m = malloc(sizeof *m);
    if (!m) return side->error = ENOMEM, 0;
    m->device = device, m->side = side, m->reach = reach, m->error = m->turn = 0, m->shifts_made = 0;
    side->holds = side->striping && reach == REGISTERED;
    m->slot_bytes = side->holds ? least(device->slot_bytes, stripe_most_held(side) / GPU_SLOTS) : device->slot_bytes;
    for (int turn = 0; turn < GPU_SLOTS; turn++) m->launches[turn].queued = false, settle(m, turn);
    for (size_t i = 0; i < count; i++) add_piece(m, pieces + i);
    if (m->launches[m->turn].tasks && goes_on(m)) start(m);
    for (int later = 1; later < GPU_SLOTS; later++) settle(m, (m->turn + later) % GPU_SLOTS);
    int error = m->error;
    if (error) device->drain(device->copies), device->drain(device->kernels);
    free(m);
    return error;
}

/* Moves tasks between packed memory and an engine's blocks, and checksums them in the same pass. A warp takes one
 * task at a time. Sizes are arguments, so one compilation serves every layout. */
#include "address.h"

#define WARP 32
#define STRIPE (16 * WARP) /* What a warp moves at once: 16 neighbouring bytes in each lane. */
#define IN_FLIGHT 4        /* Stripes that are read before the first is used. */
#define POLYNOMIAL 0x82F63B78u
#define TABLE (7 * 32)

typedef unsigned char u8;
typedef unsigned int u32;

/* CRC-32C is linear, so a register times a constant is a sum over its bits. Five bits at a time have 32 products,
 * one in each bank of shared memory, and so no two lanes ever wait for each other. */
SHARED u32 times_table(const u32 *table, u32 value) {
    u32 product = 0;
#pragma unroll
    for (int i = 0; i < 7; i++) product ^= table[32 * i + (value >> 5 * i & 31)];
    return product;
}

SHARED u32 times(u32 a, u32 b) {
    u32 product = 0;
#pragma unroll 8
    for (int i = 0; i < 32; i++, a <<= 1, b = (b >> 1) ^ (b & 1 ? POLYNOMIAL : 0)) product ^= a >> 31 ? b : 0;
    return product;
}

/* 0 if that byte of the slice has no place. */
SHARED i64 own_address(const paged_slice *s, const int *blocks, u32 byte) {
    i64 row = row_address(s, blocks, 0, byte / (u32)s->row_bytes);
    return row ? row + byte_offset(s, byte % (u32)s->row_bytes) : 0;
}

/* Bytes before the slice's start, and those that have no place, are zeros. Nothing is read again soon, so the
 * caches are bypassed. */
template <bool gather, typename unit>
SHARED unit read_unit(const task *work, const int *blocks, int at) {
    i64 address = at < 0 ? 0 : gather ? own_address(&work->slice, blocks, at) : work->packed + at;
    return address ? __ldcs((const unit *)address) : unit();
}

template <bool gather, typename unit>
SHARED void write_unit(const task *work, const int *blocks, int at, unit value) {
    i64 address = at < 0 ? 0 : gather ? work->packed + at : own_address(&work->slice, blocks, at);
    if (address) __stcs((unit *)address, value);
}

/* Each of a lane's four words is a register of its own, which is carried over a stripe at each step. */
SHARED uint4 fold(const u32 *table, uint4 sums, uint4 words) {
    words.x ^= times_table(table, sums.x), words.y ^= times_table(table, sums.y);
    words.z ^= times_table(table, sums.z), words.w ^= times_table(table, sums.w);
    return words;
}

/* Where this lane starts, so that the last stripe ends with the slice. Zeros in front leave a register at 0. */
SHARED int first_byte(int size, int step, int lane) { return size - (size + step - 1) / step * step + 16 * lane; }

/* For rows that are contiguous, and aligned on both sides. */
template <bool gather>
SHARED uint4 move_vectors(task work, const int *blocks, const u32 *table, int size, int lane) {
    work.slice.interleave = 1, work.slice.item_bytes = work.slice.row_bytes; /* They are, and now the compiler knows. */
    uint4 sums = uint4();
    for (int at = first_byte(size, IN_FLIGHT * STRIPE, lane); at < size; at += IN_FLIGHT * STRIPE) {
        uint4 vectors[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) vectors[i] = read_unit<gather, uint4>(&work, blocks, at + i * STRIPE);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            write_unit<gather>(&work, blocks, at + i * STRIPE, vectors[i]);
            sums = fold(table, sums, vectors[i]);
        }
    }
    return sums;
}

template <bool gather, typename unit>
SHARED uint4 move_units(const task *work, const int *blocks, const u32 *table, int size, int lane) {
    uint4 sums = uint4();
    for (int at = first_byte(size, STRIPE, lane); at < size; at += STRIPE) {
        uint4 words = uint4();
#pragma unroll 1
        for (int byte = 0; byte < 16; byte += sizeof(unit)) {
            unit value = read_unit<gather, unit>(work, blocks, at + byte);
            write_unit<gather>(work, blocks, at + byte, value);
            if (byte % 4 == 0) words.x = words.y, words.y = words.z, words.z = words.w, words.w = 0;
            words.w |= (u32)value << 8 * (byte % 4);
        }
        sums = fold(table, sums, words);
    }
    return sums;
}

template <bool gather>
SHARED uint4 move_task(const task *work, const int *blocks, const u32 *table, int lane) {
    const paged_slice *s = &work->slice;
    int size = s->rows * s->row_bytes;
    bool plain = s->item_bytes == s->row_bytes && s->interleave == 1;
    i64 bits = work->packed | s->address | s->row_stride | s->block_stride | s->item_bytes | (plain ? 0 : s->item_stride);
    if (plain && bits % 16 == 0) return move_vectors<gather>(*work, blocks, table, size, lane);
    if (bits % 4 == 0) return move_units<gather, u32>(work, blocks, table, size, lane);
    return move_units<gather, u8>(work, blocks, table, size, lane);
}

/* `constants` are the tables for a stripe and for a word, and then what carries each lane's last word to the end of its
 * stripe. Each task's raw register, from a start of 0, goes to `registers`. */
extern "C" __global__ void __launch_bounds__(1024, 1) move(const order *given, const u32 *constants, u32 *registers) {
    __shared__ u32 tables[2 * TABLE];
    for (int i = threadIdx.x; i < 2 * TABLE; i += blockDim.x) tables[i] = constants[i];
    __syncthreads();
    const task *tasks = (const task *)(given + 1);
    const int *blocks = (const int *)given, lane = threadIdx.x % WARP, count = given->count, gather = given->gather;
    for (int n = threadIdx.x / WARP * gridDim.x + blockIdx.x; n < count; n += blockDim.x / WARP * gridDim.x) {
        uint4 sums = gather ? move_task<true>(tasks + n, blocks, tables, lane) : move_task<false>(tasks + n, blocks, tables, lane);
        const u32 *word = tables + TABLE;
        u32 sum = times_table(word, times_table(word, times_table(word, sums.x) ^ sums.y) ^ sums.z) ^ sums.w;
        sum = times(sum, constants[2 * TABLE + lane]);
        for (int apart = WARP / 2; apart; apart /= 2) sum ^= __shfl_down_sync(~0u, sum, apart);
        if (!lane) registers[n] = sum;
    }
}

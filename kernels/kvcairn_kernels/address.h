/* Where a stored slice lies in an engine's paged memory. C and CUDA both compile this one source. */
#pragma once

#ifdef __CUDACC__
#define SHARED static __device__ __forceinline__
#else
#define SHARED static inline
#endif

typedef long long i64;

/* One head of one layer's K or V. A row is one token's slot. Rows are numbered along the sequence, and a
 * table says which of the engine's blocks holds each `block_rows` of them. A plain array is one block, with a
 * `block_stride` of 0. */
typedef struct {
    i64 address; /* of row 0 in block 0 */
    i64 first_row, rows; /* of page 0; each further page starts `rows` later */
    i64 row_bytes, row_stride;
    i64 block_rows, block_stride;
    i64 table; /* where its block ids start */
    i64 item_bytes, item_stride; /* a row whose bytes are contiguous is one item */
    i64 interleave; /* so many rows have their items interleaved; mostly 1 */
} paged_slice;

/* 0 if the row has no place: it lies before the sequence's start, or its block id is negative. */
SHARED i64 row_address(const paged_slice *s, const int *blocks, i64 page, i64 row) {
    i64 at = s->first_row + page * s->rows + row;
    if (at < 0) return 0;
    int block = blocks[s->table + (unsigned)at / (unsigned)s->block_rows];
    if (block < 0) return 0;
    unsigned within = (unsigned)at % (unsigned)s->block_rows;
    unsigned interleaved = s->interleave == 1 ? 0 : within % (unsigned)s->interleave;
    return s->address + block * s->block_stride + (within - interleaved) * s->row_stride + interleaved * s->item_bytes;
}

/* Of a row's byte, from the row's address. */
SHARED i64 byte_offset(const paged_slice *s, i64 byte) {
    if (s->item_bytes == s->row_bytes) return byte;
    return (unsigned)byte / (unsigned)s->item_bytes * s->item_stride + (unsigned)byte % (unsigned)s->item_bytes;
}

/* What one warp of the GPU's kernel moves: a slice of page 0, and the address of its packed bytes. */
typedef struct {
    paged_slice slice;
    i64 packed;
} task;

/* What a launch is told. Its tasks follow, and their block ids lie before it: a slice's `table` counts from here. */
typedef struct {
    i64 count, gather;
} order;

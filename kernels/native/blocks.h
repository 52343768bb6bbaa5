/* Moves slices between an engine's paged memory and their packed form, with one checksum for each. */
#pragma once
#include "crc32c.h"
#include "packed.h"

/* The same slices of several pages. Their packed form is page after page. */
typedef struct {
    const paged_slice *slices;
    size_t count;
    const int *blocks;
    size_t first_page, pages;
    uint32_t *sums; /* [pages][count] */
} piece;

static inline i64 slice_bytes(const paged_slice *s) { return s->rows * s->row_bytes; }
i64 piece_bytes(const piece *work);

/* Some of a slice's bytes in that page, after the first `done`, as a slice of page 0. It has from 1 to `most`. */
paged_slice part_of(const paged_slice *s, i64 page, i64 done, i64 most);

/* On the CPU. With no `side`, only the checksums are computed. */
void move_piece(const piece *work, packed *side, const crc_kernel *kernel);

/* CRC-32C fused with a copy, in one version for each instruction set. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Continues `crc` over `src`, and copies it to `dst` unless that is NULL.
 * `stream` asks for stores that bypass the CPU's caches; end them with crc_fence(). */
typedef uint32_t (*crc_copy_fn)(uint32_t crc, uint8_t *dst, const uint8_t *src, size_t n, bool stream);

#define CRC_LINE 64
#define CRC_STREAM_ALIGNMENT 16 /* of what the steps write past the caches */

/* One of several checksums that advance by turns. It starts as CRC_FIRST_LINE: the bytes that take the raw
 * register from 0 to ~0. */
typedef struct {
    _Alignas(CRC_LINE) uint32_t lanes[CRC_LINE / 4];
    uint8_t *flat; /* where its next bytes are packed */
} crc_stream;

#define CRC_FIRST_LINE {[15] = 0x641F6454u}

typedef struct {
    int64_t offset, rows, row_bytes, stride; /* rows of whole lines, or whole lines of 8-byte rows */
    /* For a gather, where as many bytes lie that it will soon want; negative for ~fetch in the next call. For a
     * scatter, how far ahead in its stream they do. */
    int64_t fetch;
    crc_stream *of;
} crc_step;

/* Copies each step's rows between `own` + offset and its stream. `next` is the `own` of the call after this. */
typedef void (*crc_steps_fn)(const crc_step *steps, size_t count, uint8_t *own, const uint8_t *next, bool gather,
                             bool stream);

typedef struct {
    const char *name;
    crc_copy_fn run;
    crc_steps_fn steps; /* NULL if there is none, and then so is `finish` */
    void (*finish)(const crc_stream *streams, size_t count, uint32_t *sums);
} crc_kernel;

#define CRC_MAX_KERNELS 3

/* Lists the kernels that this CPU can run, slowest first, and returns their number. */
int crc_init(crc_kernel kernels[CRC_MAX_KERNELS]);
void crc_fence(void);

/* A CRC's raw register is a polynomial, with x to the power of 0 in its top bit. */
#define CRC_ONE 0x80000000u
uint32_t crc_times(uint32_t a, uint32_t b);
/* Multiplying by this carries a register over so many zeros. */
uint32_t crc_shift(uint64_t bytes);

/* CRC-32C fused with a copy, in one version for each instruction set. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Continues `crc` over `src`, and copies it to `dst` unless that is NULL.
 * `stream` asks for stores that bypass the CPU's caches; end them with crc_fence(). */
typedef uint32_t (*crc_copy_fn)(uint32_t crc, uint8_t *dst, const uint8_t *src, size_t n, bool stream);

typedef struct {
    const char *name;
    crc_copy_fn run;
} crc_kernel;

#define CRC_MAX_KERNELS 3

/* Lists the kernels that this CPU can run, slowest first, and returns their number. */
int crc_init(crc_kernel kernels[CRC_MAX_KERNELS]);
void crc_fence(void);

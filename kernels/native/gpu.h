/* Drives blocks.cu and the copy engine, through a few slots that take turns. */
#pragma once
#include "blocks.h"

#define GPU_SLOTS 3
#define GPU_TASKS 4096 /* in one launch */
/* A slice of up to so many bytes is one task, since joining the checksums of parts takes the CPU longer than the bus takes
 * for them. A larger one is cut into many parts, for many warps. */
#define GPU_TASK_BYTES (64 << 10)
#define GPU_PART_BYTES (16 << 10)
#define GPU_BLOCK_IDS (2 * GPU_TASK_BYTES) /* Enough for any one task. */
#define GPU_CONSTANTS (2 * 7 * 32 + 32)
/* Host memory is registered in pieces that end at multiples of this, and no copy may cross from one to the next. */
#define GPU_REGISTERED_PIECE (64 << 20)

/* Ids are added downwards and tasks upwards, so what is used is one run. */
typedef struct {
    int ids[GPU_BLOCK_IDS];
    order order;
    task tasks[GPU_TASKS];
    uint32_t registers[GPU_TASKS]; /* The kernel writes these to the host. */
} gpu_control;

typedef struct {
    uint8_t *ring, *pinned;
    gpu_control *device_control, *control;
    void *half_done, *done; /* events */
    void *few_blocks, *many_blocks; /* Graphs that run the kernel on this slot. */
} gpu_slot;

/* gpu_mover.py fills this in, with 64 bits for each field. The calls are the CUDA driver's. */
typedef struct {
    int (*copy)(const void *to, const void *from, size_t size, void *stream);
    int (*launch)(void *graph, void *stream);
    int (*record)(void *event, void *stream);
    int (*follow)(void *stream, void *event, unsigned flags);
    int (*wait)(void *event);
    int (*drain)(void *stream);
    void *copies, *kernels; /* streams */
    i64 slot_bytes, least_copy;
    gpu_slot slots[GPU_SLOTS];
} gpu;

/* Where the packed side is, for the GPU. */
typedef enum {
    OUT_OF_REACH, /* A stream, or host memory that is not registered. The CPU passes it through pinned memory. */
    REGISTERED,   /* Host memory. */
    ON_DEVICE,    /* Device memory, or a call that fills some. */
} gpu_reach;

void gpu_constants(uint32_t constants[GPU_CONSTANTS]);
/* The GPU's context must be current. Returns 0 or the driver's error, and either way leaves nothing under way. */
int gpu_move(const gpu *device, const piece *pieces, size_t count, packed *side, gpu_reach reach);

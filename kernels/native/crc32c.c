#include "crc32c.h"

#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "stored pages are little-endian"
#endif

#define POLYNOMIAL 0x82F63B78u

static uint32_t times_x(uint32_t value, int times) {
    while (times--) value = (value >> 1) ^ (value & 1 ? POLYNOMIAL : 0);
    return value;
}

uint32_t crc_times(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = times_x(b, 1)) product ^= a & CRC_ONE ? b : 0;
    return product;
}

static uint32_t doubling_shifts[64];

uint32_t crc_shift(uint64_t bytes) {
    uint32_t shift = CRC_ONE;
    for (int bit = 0; bytes; bytes >>= 1, bit++)
        if (bytes & 1) shift = crc_times(shift, doubling_shifts[bit]);
    return shift;
}

/* The body of a kernel that takes eight bytes at a time. `crc` is the raw register. */
#define WORD_LOOP(word_step, byte_step)                  \
    size_t i = 0;                                        \
    for (uint64_t word; i + 8 <= n; i += 8) {            \
        memcpy(&word, src + i, 8);                       \
        if (dst) memcpy(dst + i, &word, 8);              \
        crc = (uint32_t)word_step(crc, word);            \
    }                                                    \
    for (; i < n; i++) {                                 \
        uint8_t byte = src[i];                           \
        if (dst) dst[i] = byte;                          \
        crc = byte_step(crc, byte);                      \
    }

static uint32_t table[8][256];

static inline uint32_t table_byte(uint32_t crc, uint8_t byte) { return (crc >> 8) ^ table[0][(crc ^ byte) & 255]; }

static inline uint32_t table_word(uint32_t crc, uint64_t word) {
    uint32_t next = 0;
    word ^= crc;
    for (int i = 0; i < 8; i++) next ^= table[7 - i][(word >> 8 * i) & 255];
    return next;
}

static uint32_t portable(uint32_t crc, uint8_t *dst, const uint8_t *src, size_t n, bool stream) {
    crc = ~crc;
    WORD_LOOP(table_word, table_byte)
    return ~crc;
}

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#define BLOCK 128
#define PREFETCH_AHEAD 1024

/* Multiplying a lane's two halves by these carries its remainder one block, or one line, further. */
static uint64_t fold_low, fold_high, line_low, line_high;

__attribute__((target("sse4.2"))) static inline uint32_t words(uint32_t crc, uint8_t *dst, const uint8_t *src,
                                                                size_t n) {
    WORD_LOOP(_mm_crc32_u64, _mm_crc32_u8)
    return crc;
}

/* Each vector is loaded once, then both stored and folded, so the checksum is of the very bytes that were
 * copied even if the source changes. What the lanes hold at the end has the CRC of all that they took in. */
#define FOLDING_KERNEL(name, features, vector, load, store, store_stream, multiply, from_crc, constants)    \
    __attribute__((target(features))) static uint32_t name(uint32_t crc, uint8_t *dst, const uint8_t *src, \
                                                           size_t n, bool stream) {                         \
        enum { LANES = BLOCK / sizeof(vector) };                                                            \
        if (n < 2 * BLOCK) return ~words(~crc, dst, src, n);                                                \
        size_t at = dst && stream ? -(uintptr_t)dst % CRC_LINE : 0;                                         \
        crc = words(~crc, dst, src, at);                                                                    \
        const vector fold = constants;                                                                      \
        vector carried[LANES] = {from_crc(crc)}, lanes[LANES] = {0};                                        \
        for (; at + BLOCK <= n; at += BLOCK) {                                                              \
            __builtin_prefetch(src + at + PREFETCH_AHEAD);                                                  \
            __builtin_prefetch(src + at + PREFETCH_AHEAD + CRC_LINE);                                       \
            _Pragma("GCC unroll 8") for (int i = 0; i < LANES; i++) {                                       \
                vector bytes = load((const vector *)(src + at) + i);                                        \
                if (dst && stream) store_stream((vector *)(dst + at) + i, bytes);                           \
                else if (dst) store((vector *)(dst + at) + i, bytes);                                       \
                lanes[i] = carried[i] ^ bytes;                                                              \
                carried[i] = multiply(lanes[i], fold, 0x00) ^ multiply(lanes[i], fold, 0x11);               \
            }                                                                                               \
        }                                                                                                   \
        crc = words(0, NULL, (const uint8_t *)lanes, BLOCK);                                                \
        return ~words(crc, dst ? dst + at : NULL, src + at, n - at);                                        \
    }

typedef long long loose_word __attribute__((aligned(1), may_alias));

/* `gather` and `stream` are constants here. Rows of eight bytes are NVFP4's scales. A scatter that cannot
 * stream must read each line that it writes, and so asks for those of the next call. */
#define STEPS_LOOP(vector, load, store, store_stream, multiply, gather, stream)                             \
    for (const crc_step *step = steps; step < steps + count; step++) {                                      \
        vector lanes[LANES], *kept = (vector *)step->of->lanes;                                             \
        uint8_t *flat = step->of->flat, *row = own + step->offset;                                          \
        const uint8_t *ahead = step->fetch < 0 ? next + ~step->fetch : own + step->fetch;                   \
        intptr_t to_ahead = gather ? ahead - flat : step->fetch;                                            \
        _Pragma("GCC unroll 4") for (int i = 0; i < LANES; i++) lanes[i] = kept[i];                         \
        int64_t rows = step->rows, size = step->row_bytes, stride = step->stride;                           \
        for (; size == 8 && rows; rows -= CRC_LINE / 8, flat += CRC_LINE) {                                 \
            __builtin_prefetch(flat + to_ahead);                                                            \
            _Pragma("GCC unroll 4") for (int i = 0; i < LANES; i++) {                                       \
                vector bytes = gather ? (vector){0} : load((const vector *)flat + i);                       \
                _Pragma("GCC unroll 4") for (size_t j = 0; j < sizeof(vector) / 8; j++, row += stride) {    \
                    if (gather) bytes[j] = *(const loose_word *)row;                                        \
                    else *(loose_word *)row = bytes[j], __builtin_prefetch(next + (row - own), 1);          \
                }                                                                                           \
                if (gather && stream) store_stream((vector *)flat + i, bytes);                              \
                else if (gather) store((vector *)flat + i, bytes);                                          \
                lanes[i] = multiply(lanes[i], fold, 0x00) ^ bytes ^ multiply(lanes[i], fold, 0x11);         \
            }                                                                                               \
        }                                                                                                   \
        for (; rows--; row += stride) {                                                                     \
            for (uint8_t *line = row; line < row + size; line += CRC_LINE, flat += CRC_LINE) {              \
                if (!gather && !stream) __builtin_prefetch(next + (line - own) + CRC_LINE - 1, 1);          \
                __builtin_prefetch(flat + to_ahead);                                                        \
                _Pragma("GCC unroll 4") for (int i = 0; i < LANES; i++) {                                   \
                    vector bytes = load((const vector *)(gather ? line : flat) + i);                        \
                    if (stream) store_stream((vector *)(gather ? flat : line) + i, bytes);                  \
                    else store((vector *)(gather ? flat : line) + i, bytes);                                \
                    lanes[i] = multiply(lanes[i], fold, 0x00) ^ bytes ^ multiply(lanes[i], fold, 0x11);     \
                }                                                                                           \
            }                                                                                               \
        }                                                                                                   \
        step->of->flat = flat;                                                                              \
        _Pragma("GCC unroll 4") for (int i = 0; i < LANES; i++) kept[i] = lanes[i];                         \
    }

#define STEPS_KERNEL(name, features, vector, load, store, store_stream, multiply, constants)                \
    __attribute__((target(features))) static void name(const crc_step *steps, size_t count, uint8_t *own,   \
                                                       const uint8_t *next, bool gather, bool stream) {     \
        enum { LANES = CRC_LINE / sizeof(vector) };                                                         \
        const vector fold = constants;                                                                      \
        if (gather && stream) STEPS_LOOP(vector, load, store, store_stream, multiply, true, true)           \
        else if (gather) STEPS_LOOP(vector, load, store, store_stream, multiply, true, false)               \
        else if (stream) STEPS_LOOP(vector, load, store, store_stream, multiply, false, true)               \
        else STEPS_LOOP(vector, load, store, store_stream, multiply, false, false)                          \
    }

__attribute__((target("sse4.2"))) static void finish(const crc_stream *streams, size_t count, uint32_t *sums) {
    for (size_t i = 0; i < count; i++) sums[i] = ~words(0, NULL, (const uint8_t *)streams[i].lanes, CRC_LINE);
}

#define CRC_IN_256(crc) _mm256_set_epi64x(0, 0, 0, crc)

__attribute__((target("avx2"))) static inline void stream_halves(__m256i *to, __m256i bytes) {
    _mm_stream_si128((__m128i *)to, _mm256_castsi256_si128(bytes));
    _mm_stream_si128((__m128i *)to + 1, _mm256_extracti128_si256(bytes, 1));
}

FOLDING_KERNEL(sse42, "sse4.2,pclmul", __m128i, _mm_loadu_si128, _mm_storeu_si128, _mm_stream_si128,
               _mm_clmulepi64_si128, _mm_cvtsi32_si128, _mm_set_epi64x(fold_high, fold_low))
FOLDING_KERNEL(avx2, "avx2,pclmul,vpclmulqdq", __m256i, _mm256_loadu_si256, _mm256_storeu_si256,
               _mm256_stream_si256, _mm256_clmulepi64_epi128, CRC_IN_256,
               _mm256_set_epi64x(fold_high, fold_low, fold_high, fold_low))

STEPS_KERNEL(sse42_steps, "sse4.2,pclmul", __m128i, _mm_loadu_si128, _mm_storeu_si128, _mm_stream_si128,
             _mm_clmulepi64_si128, _mm_set_epi64x(line_high, line_low))
STEPS_KERNEL(avx2_steps, "avx2,pclmul,vpclmulqdq", __m256i, _mm256_loadu_si256, _mm256_storeu_si256,
             stream_halves, _mm256_clmulepi64_epi128, _mm256_set_epi64x(line_high, line_low, line_high, line_low))

static int add_hardware_kernels(crc_kernel *kernels) {
    fold_low = times_x(CRC_ONE, 8 * BLOCK + 31);
    fold_high = times_x(CRC_ONE, 8 * BLOCK - 33);
    line_low = times_x(CRC_ONE, 8 * CRC_LINE + 31);
    line_high = times_x(CRC_ONE, 8 * CRC_LINE - 33);
    if (!__builtin_cpu_supports("sse4.2") || !__builtin_cpu_supports("pclmul")) return 0;
    kernels[0] = (crc_kernel){"sse4.2", sse42, sse42_steps, finish};
    unsigned a, b, c, d;
    if (!__builtin_cpu_supports("avx2") || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(c & bit_VPCLMULQDQ))
        return 1;
    kernels[1] = (crc_kernel){"avx2", avx2, avx2_steps, finish};
    return 2;
}

void crc_fence(void) { _mm_sfence(); }

#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>

__attribute__((target("+crc"))) static uint32_t armv8(uint32_t crc, uint8_t *dst, const uint8_t *src, size_t n,
                                                       bool stream) {
    crc = ~crc;
    WORD_LOOP(__crc32cd, __crc32cb)
    return ~crc;
}

static int add_hardware_kernels(crc_kernel *kernels) {
    if (!(getauxval(AT_HWCAP) & HWCAP_CRC32)) return 0;
    kernels[0] = (crc_kernel){"armv8", armv8};
    return 1;
}

void crc_fence(void) {}

#else
static int add_hardware_kernels(crc_kernel *kernels) { return 0; }
void crc_fence(void) {}
#endif

int crc_init(crc_kernel kernels[CRC_MAX_KERNELS]) {
    for (int slice = 0; slice < 8; slice++)
        for (uint32_t byte = 0; byte < 256; byte++) table[slice][byte] = times_x(byte, 8 * (slice + 1));
    doubling_shifts[0] = times_x(CRC_ONE, 8);
    for (int bit = 1; bit < 64; bit++) doubling_shifts[bit] = crc_times(doubling_shifts[bit - 1], doubling_shifts[bit - 1]);
    kernels[0] = (crc_kernel){"portable", portable};
    return 1 + add_hardware_kernels(kernels + 1);
}

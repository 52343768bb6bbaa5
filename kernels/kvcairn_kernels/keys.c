#include "keys.h"

#include <string.h>

enum { BLOCK = 64, CHUNK_START = 1, CHUNK_END = 2, ROOT = 8 };

static const uint32_t INITIAL[8] = {0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A,
                                    0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19};
static const int NEXT_WORD[16] = {2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8};

static inline uint32_t rotate(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

static inline void mix(uint32_t *v, int a, int b, int c, int d, const uint32_t *words) {
    v[d] = rotate(v[d] ^ (v[a] += v[b] + words[0]), 16);
    v[b] = rotate(v[b] ^ (v[c] += v[d]), 12);
    v[d] = rotate(v[d] ^ (v[a] += v[b] + words[1]), 8);
    v[b] = rotate(v[b] ^ (v[c] += v[d]), 7);
}

static void compress(uint32_t state[8], const uint8_t *block, uint32_t length, uint32_t flags) {
    uint32_t v[16] = {[14] = length, [15] = flags}, words[16], next[16];
    memcpy(v, state, 32);
    memcpy(v + 8, INITIAL, 16);
    memcpy(words, block, BLOCK);
#pragma GCC unroll 7
    for (int round = 0; round < 7; round++) {
#pragma GCC unroll 8
        for (int step = 0; step < 8; step++) { /* four columns, then four diagonals */
            int i = step % 4, slant = step / 4;
            mix(v, i, 4 + (i + slant) % 4, 8 + (i + 2 * slant) % 4, 12 + (i + 3 * slant) % 4, words + 2 * step);
        }
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) next[i] = words[NEXT_WORD[i]];
        memcpy(words, next, BLOCK);
    }
    for (int i = 0; i < 8; i++) state[i] = v[i] ^ v[i + 8];
}

void chain_keys(uint8_t (*keys)[KEY_BYTES], const uint8_t *tokens, size_t page_bytes, size_t pages) {
    uint8_t input[1024] = {'P'};
    size_t length = 1 + KEY_BYTES + page_bytes;
    for (size_t page = 0; page < pages; page++) {
        uint32_t state[8];
        memcpy(state, INITIAL, sizeof state);
        memcpy(input + 1, keys[page], KEY_BYTES);
        memcpy(input + 1 + KEY_BYTES, tokens + page * page_bytes, page_bytes);
        size_t at = 0;
        for (; length - at > BLOCK; at += BLOCK) compress(state, input + at, BLOCK, at ? 0 : CHUNK_START);
        compress(state, input + at, (uint32_t)(length - at), (at ? 0 : CHUNK_START) | CHUNK_END | ROOT);
        memcpy(keys[page + 1], state, KEY_BYTES);
    }
}

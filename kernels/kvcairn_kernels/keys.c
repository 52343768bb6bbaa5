#include "keys.h"

#include <string.h>

enum { BLOCK = 64, CHUNK = 1024, CHUNK_START = 1, CHUNK_END = 2, PARENT = 4, ROOT = 8 };

static const uint32_t INITIAL[8] = {0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A,
                                    0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19};
static const int NEXT_WORD[16] = {2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8};

/* Inputs of one length are hashed side by side, one in each lane. */
#define LANES 8
typedef uint32_t lanes __attribute__((vector_size(4 * LANES)));

#define ROTATE(word, bits) (turned = (word), turned >> bits | turned << (32 - bits))

/* Declares `v`, whose two halves then make the next state. `at` selects from a `lanes`, or is empty. */
#define ROUNDS(word, at)                                                                                 \
    word v[16] = {0}, next[16], turned;                                                                  \
    for (int i = 0; i < 8; i++) v[i] = state[i] at;                                                      \
    for (int i = 0; i < 4; i++) v[8 + i] += INITIAL[i];                                                  \
    v[12] += chunk, v[14] += length, v[15] += flags;                                                     \
    _Pragma("GCC unroll 7") for (int round = 0; round < 7; round++) {                                    \
        _Pragma("GCC unroll 8") for (int step = 0; step < 8; step++) { /* columns, then diagonals */     \
            int a = step % 4, slant = step / 4;                                                          \
            int b = 4 + (a + slant) % 4, c = 8 + (a + 2 * slant) % 4, d = 12 + (a + 3 * slant) % 4;      \
            v[d] = ROTATE(v[d] ^ (v[a] += v[b] + words[2 * step]), 16);                                  \
            v[b] = ROTATE(v[b] ^ (v[c] += v[d]), 12);                                                    \
            v[d] = ROTATE(v[d] ^ (v[a] += v[b] + words[2 * step + 1]), 8);                               \
            v[b] = ROTATE(v[b] ^ (v[c] += v[d]), 7);                                                     \
        }                                                                                                \
        _Pragma("GCC unroll 16") for (int i = 0; i < 16; i++) next[i] = words[NEXT_WORD[i]];             \
        memcpy(words, next, sizeof next);                                                                \
    }                                                                                                    \
    for (int i = 0; i < 8; i++) state[i] at = v[i] ^ v[i + 8];

static void compress_one(lanes state[8], const uint8_t *block, uint32_t chunk, uint32_t length, uint32_t flags) {
    uint32_t words[16];
    memcpy(words, block, BLOCK);
    ROUNDS(uint32_t, [0])
}

#if defined(__x86_64__) && defined(__GLIBC__)
__attribute__((target_clones("avx2", "default")))
#endif
static void compress_all(lanes state[8], const uint8_t *blocks[LANES], uint32_t chunk, uint32_t length, uint32_t flags) {
    lanes words[16];
    uint32_t turned_over[16][LANES];
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < 16; i++) memcpy(&turned_over[i][lane], blocks[lane] + 4 * i, 4);
    memcpy(words, turned_over, sizeof words);
    ROUNDS(lanes, )
}

typedef struct {
    const uint8_t *head, *body; /* An input is the one and then the other. */
    size_t head_bytes;          /* At most a block. */
    size_t body_bytes;          /* The next input has the same head, and its body follows. */
    int count;                  /* 1 or LANES */
} inputs;

static void compress(const inputs *in, lanes state[8], const uint8_t *blocks[LANES], size_t chunk, size_t length,
                     uint32_t flags) {
    if (in->count == 1) compress_one(state, blocks[0], (uint32_t)chunk, (uint32_t)length, flags);
    else compress_all(state, blocks, (uint32_t)chunk, (uint32_t)length, flags);
}

/* BLAKE3's subtree over these bytes of each input. */
static void subtree(const inputs *in, size_t start, size_t end, uint32_t root, lanes state[8]) {
    const uint8_t *blocks[LANES];
    uint32_t joined[LANES][16];
    for (int i = 0; i < 8; i++) state[i] = (lanes){0} + INITIAL[i];
    if (end - start > CHUNK) {
        size_t left = CHUNK;
        while (2 * left < end - start) left *= 2;
        lanes children[16];
        subtree(in, start, start + left, 0, children);
        subtree(in, start + left, end, 0, children + 8);
        for (int lane = 0; lane < in->count; lane++) {
            for (int i = 0; i < 16; i++) joined[lane][i] = children[i][lane];
            blocks[lane] = (const uint8_t *)joined[lane];
        }
        compress(in, state, blocks, 0, BLOCK, PARENT | root);
        return;
    }
    for (size_t at = start; at < end; at += BLOCK) {
        size_t size = end - at < BLOCK ? end - at : BLOCK, head = at ? 0 : in->head_bytes;
        for (int lane = 0; lane < in->count; lane++) {
            blocks[lane] = in->body + lane * in->body_bytes + at + head - in->head_bytes;
            if (head || size < BLOCK) {
                uint8_t *own = memset(joined[lane], 0, BLOCK);
                memcpy(own, in->head, head), memcpy(own + head, blocks[lane], size - head);
                blocks[lane] = own;
            }
        }
        uint32_t flags = (at == start ? CHUNK_START : 0) | (at + size == end ? CHUNK_END | root : 0);
        compress(in, state, blocks, start / CHUNK, size, flags);
    }
}

/* Of `tag`, `first` if that is given, and each of `count` bodies. */
static void hash(char tag, const digest first, const void *body, size_t body_bytes, int count, digest *results) {
    uint8_t head[1 + DIGEST_BYTES] = {(uint8_t)tag};
    if (first) memcpy(head + 1, first, DIGEST_BYTES);
    inputs in = {head, body, first ? sizeof head : 1, body_bytes, count};
    lanes state[8];
    subtree(&in, 0, in.head_bytes + body_bytes, ROOT, state);
    for (int lane = 0; lane < count; lane++)
        for (int i = 0; i < DIGEST_BYTES / 4; i++) memcpy(results[lane] + 4 * i, &(uint32_t){state[i][lane]}, 4);
}

void chain_keys(digest *keys, const uint8_t *tokens, size_t page_bytes, size_t pages) {
    for (size_t page = 0; page < pages; page++)
        hash('P', keys[page], tokens + page * page_bytes, page_bytes, 1, keys + page + 1);
}

void hash_entries(const uint32_t *sums, size_t slices, size_t entries, digest *content_hashes) {
    for (size_t entry = 0, count; entry < entries; entry += count) {
        count = entries - entry < LANES ? 1 : LANES;
        hash('S', NULL, sums + entry * slices, slices * sizeof *sums, (int)count, content_hashes + entry);
    }
}

size_t count_true_versions(const digest *keys, const digest *content_hashes, const digest *versions, size_t entries) {
    for (size_t entry = 0; entry < entries; entry++) {
        digest both[2], version;
        memcpy(both[0], keys[entry], DIGEST_BYTES), memcpy(both[1], content_hashes[entry], DIGEST_BYTES);
        hash('V', versions[entry], both, sizeof both, 1, &version);
        if (memcmp(version, versions[entry + 1], DIGEST_BYTES)) return entry;
    }
    return entries;
}

/* The chain of page keys. Through a Python binding, a call for each page costs more than its hashing does. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define KEY_BYTES 16
/* BLAKE3 needs no tree for an input of one chunk, which is all that is written here. */
#define MAX_PAGE_BYTES (1024 - 1 - KEY_BYTES)

/* keys[0] is given; keys[n + 1] is the digest of "P", keys[n] and page n. */
void chain_keys(uint8_t (*keys)[KEY_BYTES], const uint8_t *tokens, size_t page_bytes, size_t pages);

/* The digests that each page needs, as docs/formats.md defines them. Through a Python binding, a call for each page
 * would cost more than its hashing does, and hold the GIL. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define DIGEST_BYTES 16
typedef uint8_t digest[DIGEST_BYTES];

/* keys[0] is given; keys[n + 1] is that of page n. */
void chain_keys(digest *keys, const uint8_t *tokens, size_t page_bytes, size_t pages);
/* `sums` is [entries][slices]. */
void hash_entries(const uint32_t *sums, size_t slices, size_t entries, digest *content_hashes);
/* How many leading entries have the version that is stated. versions[0] is that of the first one's parent. */
size_t count_true_versions(const digest *keys, const digest *content_hashes, const digest *versions, size_t entries);

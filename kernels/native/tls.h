/* Moves the records of a connection that tls.py has made, without the interpreter. */
#pragma once
#include <stdbool.h>
#include <sys/types.h>

/* SSL_read_ex, SSL_write_ex, SSL_get_error and ERR_clear_error, as openssl.py finds them. */
typedef struct {
    int (*read)(void *, void *, size_t, size_t *), (*write)(void *, void *, size_t, size_t *);
    int (*get_error)(void *, int);
    void (*clear_errors)(void);
} tls_functions;
extern tls_functions openssl;

/* Like send or recv on a socket that does not block. With EAGAIN, `events` is what to wait for. */
ssize_t tls_move(void *connection, void *bytes, size_t size, bool sending, short *events);

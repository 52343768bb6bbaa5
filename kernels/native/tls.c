#include "tls.h"

#include <errno.h>
#include <poll.h>
#include <stddef.h>

/* OpenSSL's own values, from 1.1.1 on. Its headers would tie the build to one release. */
enum { WANT_READ = 2, WANT_WRITE = 3, SYSCALL = 5, ZERO_RETURN = 6 };

tls_functions openssl;

ssize_t tls_move(void *connection, void *bytes, size_t size, bool sending, short *events) {
    size_t moved;
    openssl.clear_errors(); /* Another's would be taken for this call's. */
    errno = 0;
    if ((sending ? openssl.write : openssl.read)(connection, bytes, size, &moved)) return (ssize_t)moved;
    int of_system = errno, why = openssl.get_error(connection, 0);
    openssl.clear_errors();
    *events = why == WANT_WRITE ? POLLOUT : POLLIN;
    if (why == WANT_READ || why == WANT_WRITE) errno = EAGAIN;
    else if (why == SYSCALL || why == ZERO_RETURN) errno = of_system ? of_system : ECONNRESET;
    else errno = ECONNABORTED; /* A record was cut off or altered. */
    return -1;
}

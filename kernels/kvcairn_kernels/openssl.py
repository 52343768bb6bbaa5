"""The public functions of the OpenSSL that Python's ssl module has loaded, and its errors as Python's.

They are looked up at run time, so one wheel serves every release from 1.1.1 on.
"""

import _ssl
import ctypes
import os
import select
import ssl
from ctypes import c_char_p, c_int, c_long, c_size_t, c_ulong, c_void_p
from typing import Any

from kvcairn_kernels import _native

CTRL_MODE, CTRL_SET_READ_AHEAD, CTRL_SET_TLSEXT_HOSTNAME, CTRL_SET_MIN_PROTO_VERSION = 33, 41, 55, 123
MODE_PARTIAL_WRITES = 1 | 2  # SSL_MODE_ENABLE_PARTIAL_WRITE and SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER
FILETYPE_PEM = 1
NO_PARTIAL_WILDCARDS = 4

# Each function's result, and then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ASN1_TIME_diff": (c_int, c_void_p, c_void_p, c_void_p, c_void_p),
    "ERR_clear_error": (None,),
    "ERR_peek_last_error": (c_ulong,),
    "ERR_reason_error_string": (c_char_p, c_ulong),
    "OPENSSL_sk_value": (c_void_p, c_void_p, c_int),
    "OpenSSL_version_num": (c_ulong,),
    "SSL_CTX_check_private_key": (c_int, c_void_p),
    "SSL_CTX_ctrl": (c_long, c_void_p, c_int, c_long, c_void_p),
    "SSL_CTX_free": (None, c_void_p),
    "SSL_CTX_get0_param": (c_void_p, c_void_p),
    "SSL_CTX_load_verify_locations": (c_int, c_void_p, c_char_p, c_char_p),
    "SSL_CTX_new": (c_void_p, c_void_p),
    "SSL_CTX_set_cipher_list": (c_int, c_void_p, c_char_p),
    "SSL_CTX_set_ciphersuites": (c_int, c_void_p, c_char_p),
    "SSL_CTX_set_default_passwd_cb_userdata": (None, c_void_p, c_char_p),
    "SSL_CTX_set_default_read_buffer_len": (None, c_void_p, c_size_t),
    "SSL_CTX_set_num_tickets": (c_int, c_void_p, c_size_t),
    "SSL_CTX_set_options": (c_ulong, c_void_p, c_ulong),
    "SSL_CTX_set_security_level": (None, c_void_p, c_int),
    "SSL_CTX_set_verify": (None, c_void_p, c_int, c_void_p),
    "SSL_CTX_use_PrivateKey_file": (c_int, c_void_p, c_char_p, c_int),
    "SSL_CTX_use_certificate_chain_file": (c_int, c_void_p, c_char_p),
    "SSL_accept": (c_int, c_void_p),
    "SSL_connect": (c_int, c_void_p),
    "SSL_ctrl": (c_long, c_void_p, c_int, c_long, c_void_p),
    "SSL_free": (None, c_void_p),
    "SSL_get0_param": (c_void_p, c_void_p),
    "SSL_get_error": (c_int, c_void_p, c_int),
    "SSL_get_peer_cert_chain": (c_void_p, c_void_p),
    "SSL_get_verify_result": (c_long, c_void_p),
    "SSL_new": (c_void_p, c_void_p),
    "SSL_read": (c_int, c_void_p, c_void_p, c_int),
    "SSL_set_fd": (c_int, c_void_p, c_int),
    "SSL_write": (c_int, c_void_p, c_void_p, c_int),
    "TLS_method": (c_void_p,),
    "X509_VERIFY_PARAM_set1_host": (c_int, c_void_p, c_char_p, c_size_t),
    "X509_VERIFY_PARAM_set1_ip_asc": (c_int, c_void_p, c_char_p),
    "X509_VERIFY_PARAM_set_flags": (c_int, c_void_p, c_ulong),
    "X509_VERIFY_PARAM_set_hostflags": (None, c_void_p, c_int),
    "X509_get0_notAfter": (c_void_p, c_void_p),
    "X509_verify_cert_error_string": (c_char_p, c_long),
}
# No call blocks, so the others keep the GIL: they take less time than handing it over does.
_WITHOUT_GIL = ("SSL_accept", "SSL_connect")
_FOR_BULK_BYTES = ("SSL_read_ex", "SSL_write_ex", "SSL_get_error", "ERR_clear_error")


def _load() -> Any:
    """The library, or None if Python hides it."""
    file = getattr(_ssl, "__file__", None)  # None is the interpreter itself.
    try:
        library, without_gil = ctypes.PyDLL(file, use_errno=True), ctypes.CDLL(file, use_errno=True)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = (without_gil if name in _WITHOUT_GIL else library)[name]
            function.restype, function.argtypes = result, arguments
            setattr(library, name, function)
        _native.tls_use(*(ctypes.cast(library[name], c_void_p).value or 0 for name in _FOR_BULK_BYTES))
    except (OSError, AttributeError):
        return None
    return library if library.OpenSSL_version_num() == ssl.OPENSSL_VERSION_NUMBER else None


lib = _load()


def _take_error(connection: int = 0) -> ssl.SSLError:
    """This thread's latest error, in the words of Python's ssl module."""
    text = (lib.ERR_reason_error_string(lib.ERR_peek_last_error()) or b"unknown error").decode()
    lib.ERR_clear_error()
    reason = text.upper().replace(" ", "_")
    if reason == "CERTIFICATE_VERIFY_FAILED":
        text += f": {lib.X509_verify_cert_error_string(lib.SSL_get_verify_result(connection)).decode()}"
    error = ssl.SSLError(ssl.SSL_ERROR_SSL, f"[SSL: {reason}] {text}")
    error.reason = reason
    return error


def require(result: int | None) -> int:
    """The result of a call that gives 0 or NULL when it fails."""
    if not result:
        raise _take_error()
    return result


def awaited_events(connection: int, result: int) -> int:
    """After a call has failed: what to poll for, or 0 if the connection has ended. Raises other errors."""
    of_system, why = ctypes.get_errno(), lib.SSL_get_error(connection, result)
    if why in (ssl.SSL_ERROR_WANT_READ, ssl.SSL_ERROR_WANT_WRITE):
        return select.POLLIN if why == ssl.SSL_ERROR_WANT_READ else select.POLLOUT
    error = _take_error(connection)
    if why == ssl.SSL_ERROR_SYSCALL and of_system:
        raise OSError(of_system, os.strerror(of_system))
    if why == ssl.SSL_ERROR_SSL and error.reason != "UNEXPECTED_EOF_WHILE_READING":
        raise error
    return 0

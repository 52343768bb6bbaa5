/* Python's view of the C files; _native.pyi describes each call. None holds the GIL for long. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "gpu.h"
#include "stripe.h"
#include "tls.h"

static crc_kernel kernels[CRC_MAX_KERNELS];
static int kernel_count, chosen;

/* Returns `result`, unless there is an exception. */
static PyObject *finish(Py_buffer *buffers, size_t count, PyObject *result) {
    while (count--) PyBuffer_Release(&buffers[count]);
    if (PyErr_Occurred()) Py_CLEAR(result);
    return result;
}

static PyObject *none(void) { return Py_NewRef(Py_None); }

static bool require(bool condition, const char *otherwise) {
    if (!condition) PyErr_SetString(PyExc_ValueError, otherwise);
    return condition;
}

/* Work on fewer bytes keeps the GIL. It takes less time than two busy threads do to hand that over and back. */
#define BRIEF_BYTES (64 << 10)

static PyThreadState *release_for(i64 bytes) { return bytes > BRIEF_BYTES ? PyEval_SaveThread() : NULL; }

static void retake(PyThreadState *thread) {
    if (thread) PyEval_RestoreThread(thread);
}

/* ---- Moves */

typedef struct {
    PyObject *callable;
    PyThreadState *thread;
} callee;

static int call_python(void *opaque, uint8_t *bytes, i64 size) {
    callee *python = opaque;
    PyEval_RestoreThread(python->thread);
    PyObject *result = PyObject_CallFunction(python->callable, "LL", (i64)bytes, size);
    Py_XDECREF(result);
    python->thread = PyEval_SaveThread();
    return result ? 0 : ECANCELED;
}

static i64 span_bytes(const Py_buffer *spans) {
    i64 bytes = 0;
    for (size_t i = 0; i < (size_t)spans->len / sizeof(span); i++) bytes += ((const span *)spans->buf)[i].length;
    return bytes;
}

/* It takes three buffers. Plain spans take the first, and leave `work` without slices. */
static bool open_piece(PyObject *given, piece *work, Py_buffer *b) {
    if (!PyTuple_Check(given)) return !PyObject_GetBuffer(given, b, PyBUF_SIMPLE);
    Py_ssize_t first_page;
    if (!PyArg_ParseTuple(given, "y*y*nw*", &b[0], &b[1], &first_page, &b[2])) return false;
    size_t count = (size_t)b[0].len / sizeof(paged_slice), pages = count ? (size_t)b[2].len / sizeof(uint32_t) / count : 0;
    *work = (piece){b[0].buf, count, b[1].buf, (size_t)first_page, pages, b[2].buf};
    return true;
}

/* `b` has each piece's buffers. Returns the driver's error, or -1 if the spans are not for these pieces. */
static int move_all(const piece *pieces, const Py_buffer *b, size_t count, packed *side, const Py_buffer *spans,
                    stripe *over, const gpu *device, gpu_reach reach) {
    i64 bytes = 0;
    for (size_t i = 0; i < count; i++) bytes += pieces[i].slices ? piece_bytes(pieces + i) : span_bytes(b + 3 * i);
    if (side->spans && bytes != span_bytes(spans)) return -1;
    if (over) stripe_open(side, over, bytes);
    int failure = device && !side->error ? gpu_move(device, pieces, count, side, reach) : 0;
    for (size_t i = 0; i < count && !device && !side->error; i++) {
        if (pieces[i].slices) move_piece(pieces + i, side, &kernels[chosen]);
        else packed_copy(side, b[3 * i].buf, (size_t)b[3 * i].len / sizeof(span));
    }
    stripe_close(side, failure);
    return failure;
}

static PyObject *py_move(PyObject *self, PyObject *args) {
    PyObject *given, *spans;
    Py_buffer own[3] = {0}; /* staging, the GPU, spans */
    packed side = {0};
    callee python;
    double seconds;
    int gather, reach, lend, failure = 0;
    i64 base, tls, over;
    if (!PyArg_ParseTuple(args, "O!(dLOiiiLpOL)pw*y*", &PyList_Type, &given, &seconds, &base, &spans, &reach, &side.watched,
                          &side.fd, &tls, &lend, &python.callable, &over, &gather, &own[0], &own[1]))
        return NULL;
    size_t count = (size_t)PyList_Size(given);
    piece *pieces = PyMem_Calloc(count + 1, sizeof(piece));
    Py_buffer *b = PyMem_Calloc(3 * count + 1, sizeof(Py_buffer));
    const gpu *device = own[1].len ? own[1].buf : NULL;
    bool ready = pieces && b ? require(!device || own[1].len == sizeof(gpu), "that is no GPU") : PyErr_NoMemory() != NULL;
    ready = ready && (spans == Py_None || !PyObject_GetBuffer(spans, &own[2], PyBUF_SIMPLE));
    for (size_t i = 0; ready && i < count; i++)
        ready = open_piece(PyList_GetItem(given, (Py_ssize_t)i), pieces + i, b + 3 * i) &&
                require(pieces[i].slices ? own[0].len || spans != Py_None || over : !device, "this mover cannot move that");
    if (ready) {
        side.gather = gather, side.deadline = packed_clock() + seconds, side.tls = (void *)tls, side.lend = lend;
        side.base = (uint8_t *)base, side.spans = own[2].buf, side.staging = own[0].buf, side.staging_bytes = own[0].len;
        if (python.callable != Py_None) side.call = call_python, side.callee = &python;
        python.thread = release_for(device || side.call || !side.spans ? INT64_MAX : span_bytes(&own[2]));
        failure = move_all(pieces, b, count, &side, &own[2], (stripe *)over, device, (gpu_reach)reach);
        packed_close(&side);
        retake(python.thread);
        if (require(failure >= 0, "the spans do not fit the slices") && !PyErr_Occurred() && (errno = side.error))
            PyErr_SetFromErrno(PyExc_OSError);
    }
    if (b) finish(b, 3 * count, NULL);
    PyMem_Free(pieces), PyMem_Free(b);
    return finish(own, 3, PyLong_FromLong(failure));
}

static PyObject *py_checksum(PyObject *self, PyObject *given) {
    Py_buffer b[3] = {0};
    piece work = {0};
    if (open_piece(given, &work, b)) {
        Py_BEGIN_ALLOW_THREADS
        move_piece(&work, NULL, &kernels[chosen]);
        Py_END_ALLOW_THREADS
    }
    return finish(b, 3, none());
}

static PyObject *py_send_file(PyObject *self, PyObject *args) {
    Py_buffer spans;
    packed side = {.gather = true, .watched = -1};
    int file;
    if (!PyArg_ParseTuple(args, "iiy*d", &side.fd, &file, &spans, &side.deadline)) return NULL;
    side.deadline += packed_clock();
    Py_BEGIN_ALLOW_THREADS
    packed_send_file(&side, file, spans.buf, (size_t)spans.len / sizeof(span));
    Py_END_ALLOW_THREADS
    if ((errno = side.error)) PyErr_SetFromErrno(PyExc_OSError);
    return finish(&spans, 1, none());
}

static PyObject *py_copy_striped(PyObject *self, PyObject *args) {
    Py_buffer spans;
    i64 over;
    int sending, error;
    double seconds;
    if (!PyArg_ParseTuple(args, "Ly*pd", &over, &spans, &sending, &seconds)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = stripe_copy((stripe *)over, spans.buf, (size_t)spans.len / sizeof(span), sending, packed_clock() + seconds);
    Py_END_ALLOW_THREADS
    if ((errno = error)) PyErr_SetFromErrno(PyExc_OSError);
    return finish(&spans, 1, none());
}

static PyObject *py_take_frame(PyObject *self, PyObject *args) {
    uint8_t frame[1 << 16];
    size_t size;
    Py_ssize_t most;
    double seconds;
    int fd;
    if (!PyArg_ParseTuple(args, "ind", &fd, &most, &seconds)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    size = take_frame(fd, frame, (size_t)most + 4 < sizeof frame ? (size_t)most + 4 : sizeof frame, seconds);
    Py_END_ALLOW_THREADS
    return size ? PyBytes_FromStringAndSize((char *)frame + 4, (Py_ssize_t)size - 4) : none();
}

static PyObject *py_send_at_once(PyObject *self, PyObject *args) {
    Py_buffer data;
    int fd;
    if (!PyArg_ParseTuple(args, "iy*", &fd, &data)) return NULL;
    ssize_t sent = data.len > BRIEF_BYTES ? 0 : send(fd, data.buf, (size_t)data.len, MSG_DONTWAIT | MSG_NOSIGNAL);
    return finish(&data, 1, PyLong_FromSsize_t(sent < 0 ? 0 : sent));
}

static PyObject *py_has_input(PyObject *self, PyObject *args) {
    struct pollfd watched = {.events = POLLIN};
    return PyArg_ParseTuple(args, "i", &watched.fd) ? PyBool_FromLong(poll(&watched, 1, 0) > 0) : NULL;
}

static PyObject *py_range_bytes(PyObject *self, PyObject *args) {
    Py_buffer ranges;
    i64 size = INT64_MAX;
    if (!PyArg_ParseTuple(args, "y*|L", &ranges, &size)) return NULL;
    i64 bytes = ranges.len % sizeof(span) ? -1 : range_bytes(ranges.buf, (size_t)ranges.len / sizeof(span), size);
    return finish(&ranges, 1, PyLong_FromLongLong(bytes));
}

static PyObject *py_locate(PyObject *self, PyObject *args) {
    Py_buffer b[3]; /* runs, ranges, found */
    i64 stride, first, entries, limit, count = -1;
    if (!PyArg_ParseTuple(args, "y*LLLy*Lw*", &b[0], &stride, &first, &entries, &b[1], &limit, &b[2])) return NULL;
    size_t runs = (size_t)b[0].len / sizeof(run), ranges = (size_t)b[1].len / sizeof(span);
    if (entries >= 0 && (size_t)b[2].len / sizeof(span) >= (size_t)entries * ranges + runs) {
        PyThreadState *thread = release_for(b[2].len);
        count = locate(b[0].buf, runs, stride, first, entries, b[1].buf, ranges, limit, b[2].buf);
        retake(thread);
    }
    require(count >= 0, "the extents and the ranges do not fit each other, or the tier");
    return finish(b, 3, PyLong_FromLongLong(count));
}

static PyObject *py_gpu_constants(PyObject *self, PyObject *unused) {
    uint32_t constants[GPU_CONSTANTS];
    gpu_constants(constants);
    return PyBytes_FromStringAndSize((char *)constants, sizeof constants);
}

/* ---- Checksums */

static PyObject *py_crc32c(PyObject *self, PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    return finish(&data, 1, PyLong_FromUnsignedLong(kernels[chosen].run(0, NULL, data.buf, (size_t)data.len, false)));
}

static size_t count_equal(const uint32_t *stored, size_t slices, const uint32_t *numbers, size_t count,
                          const uint32_t *computed, size_t entries) {
    bool whole = count == slices;
    for (size_t i = 0; i < count; i++) {
        if (numbers[i] >= slices) return 0;
        whole &= numbers[i] == i;
    }
    for (size_t entry = 0; entry < entries; entry++, stored += slices, computed += count) {
        if (whole && memcmp(stored, computed, count * sizeof *stored)) return entry;
        for (size_t i = 0; i < count && !whole; i++)
            if (stored[numbers[i]] != computed[i]) return entry;
    }
    return entries;
}

static PyObject *py_count_equal(PyObject *self, PyObject *args) {
    Py_buffer b[3]; /* computed, numbers, stored */
    Py_ssize_t entries;
    if (!PyArg_ParseTuple(args, "y*y*y*n", &b[0], &b[1], &b[2], &entries)) return NULL;
    size_t good = 0;
    if (require(entries > 0 && b[0].len == b[1].len * entries, "expected a row of each for every entry")) {
        PyThreadState *thread = release_for(b[0].len / 4); /* Comparing is quicker than copying. */
        good = count_equal(b[2].buf, (size_t)(b[2].len / entries) / sizeof(uint32_t), b[1].buf,
                           (size_t)b[1].len / sizeof(uint32_t), b[0].buf, (size_t)entries);
        retake(thread);
    }
    return finish(b, 3, PyLong_FromSize_t(good));
}

/* ---- The rest */

static PyObject *py_tls_use(PyObject *self, PyObject *args) {
    i64 at[4];
    if (!PyArg_ParseTuple(args, "LLLL", at, at + 1, at + 2, at + 3)) return NULL;
    openssl = (tls_functions){(void *)at[0], (void *)at[1], (void *)at[2], (void *)at[3]};
    return none();
}

static PyObject *py_map_over(PyObject *self, PyObject *args) {
    Py_buffer place;
    int fd;
    if (!PyArg_ParseTuple(args, "y*i", &place, &fd)) return NULL;
    if (mmap(place.buf, (size_t)place.len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
        PyErr_SetFromErrno(PyExc_OSError);
    return finish(&place, 1, none());
}

static PyObject *py_instruction_sets(PyObject *self, PyObject *unused) {
    PyObject *names = PyList_New(kernel_count);
    for (int i = 0; names && i < kernel_count; i++) {
        PyObject *name = PyUnicode_FromString(kernels[i].name);
        if (!name || PyList_SetItem(names, i, name)) Py_CLEAR(names);
    }
    return names;
}

static PyObject *py_use(PyObject *self, PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    for (int i = 0; i < kernel_count; i++) {
        if (strcmp(name, kernels[i].name)) continue;
        chosen = i;
        return none();
    }
    return PyErr_Format(PyExc_ValueError, "this CPU cannot run the %s kernel", name);
}

static PyMethodDef methods[] = {
    {"move", py_move, METH_VARARGS, NULL},
    {"checksum", py_checksum, METH_O, NULL},
    {"send_file", py_send_file, METH_VARARGS, NULL},
    {"copy_striped", py_copy_striped, METH_VARARGS, NULL},
    {"take_frame", py_take_frame, METH_VARARGS, NULL},
    {"send_at_once", py_send_at_once, METH_VARARGS, NULL},
    {"has_input", py_has_input, METH_VARARGS, NULL},
    {"range_bytes", py_range_bytes, METH_VARARGS, NULL},
    {"locate", py_locate, METH_VARARGS, NULL},
    {"gpu_constants", py_gpu_constants, METH_NOARGS, NULL},
    {"crc32c", py_crc32c, METH_VARARGS, NULL},
    {"count_equal", py_count_equal, METH_VARARGS, NULL},
    {"tls_use", py_tls_use, METH_VARARGS, NULL},
    {"map_over", py_map_over, METH_VARARGS, NULL},
    {"instruction_sets", py_instruction_sets, METH_NOARGS, NULL},
    {"use", py_use, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
    kernel_count = crc_init(kernels);
    chosen = kernel_count - 1;
    PyObject *made = PyModule_Create(&module);
    if (made && (PyModule_AddIntMacro(made, GPU_SLOTS) || PyModule_AddIntMacro(made, GPU_REGISTERED_PIECE) ||
                 PyModule_AddIntMacro(made, STRIPE_LANES) || PyModule_AddIntMacro(made, STRIPE_MARKS_BYTES) ||
                 PyModule_AddIntConstant(made, "GPU_CONTROL_BYTES", (sizeof(gpu_control) + 4095) & ~4095) ||
                 PyModule_AddIntConstant(made, "GPU_ORDER_AT", offsetof(gpu_control, order)) ||
                 PyModule_AddIntConstant(made, "GPU_REGISTERS_AT", offsetof(gpu_control, registers))))
        Py_CLEAR(made);
    return made;
}

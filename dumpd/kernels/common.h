/* What the kernels share. Each lane adds up its own values in a fixed order, so no result depends on the CPU. */

#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { FLOAT32, BFLOAT16, FLOAT16, FORMATS };
enum { PIECE = 1024 };

#if defined(__x86_64__) && defined(__GLIBC__) && (!defined(__clang__) || __clang_major__ >= 14)
#define WITH_AVX2_WHERE_PRESENT __attribute__((target_clones("avx2", "default")))
#else
#define WITH_AVX2_WHERE_PRESENT
#endif

#define LOWER(a, b) ((a) < (b) ? (a) : (b))
#define HIGHER(a, b) ((a) > (b) ? (a) : (b))

/* The CPU's own prefetching stops at the end of each page. This cannot fault, wherever it points. */
#define FETCH_A_PAGE_AHEAD(address) __builtin_prefetch((const void *)((uintptr_t)(address) + 4096))

static inline size_t width_of(int format) { return format == FLOAT32 ? 4 : 2; }

/* -1, with an exception set, unless the buffer holds whole values. */
static inline Py_ssize_t count_of(const Py_buffer *values, int format)
{
    if (format >= 0 && format < FORMATS && values->len % width_of(format) == 0)
        return values->len / width_of(format);
    PyErr_SetString(PyExc_ValueError, "the memory must hold whole values of a known format");
    return -1;
}

static inline uint32_t float16_widened(uint32_t half)
{
    /* Through an integer, since arithmetic on subnormal floats is slow, and the process may have turned it off. */
    float small = (float)(int32_t)(half & 0x3ff) * 0x1p-24f;
    uint32_t small_bits, exponent = half & 0x7c00, is_small = -(uint32_t)(exponent == 0);
    uint32_t other_bits = ((half & 0x7fff) << 13) + ((exponent == 0x7c00 ? 224u : 112u) << 23);
    memcpy(&small_bits, &small, sizeof small);
    return (half & 0x8000) << 16 | (small_bits & is_small) | (other_bits & ~is_small);
}

WITH_AVX2_WHERE_PRESENT static void widen(float *restrict wide, const char *restrict bytes, size_t count, int format)
{
    for (size_t line = 0; line < 2 * count; line += 64)
        FETCH_A_PAGE_AHEAD(bytes + line);
    for (size_t at = 0; at < count; at++) {
        uint16_t half;
        memcpy(&half, bytes + 2 * at, sizeof half);
        uint32_t bits = format == BFLOAT16 ? (uint32_t)half << 16 : float16_widened(half);
        memcpy(wide + at, &bits, sizeof bits);
    }
}

/* At most PIECE values from `start` on, as float32: where they lie if possible, and otherwise in `spare`. */
static inline const float *piece_of(const void *values, int format, size_t start, size_t count, float *spare)
{
    const char *bytes = (const char *)values + start * width_of(format);
    if (format != FLOAT32)
        widen(spare, bytes, count, format);
    else if ((uintptr_t)bytes % sizeof(float))
        memcpy(spare, bytes, count * sizeof(float));
    else
        return (const float *)bytes;
    return spare;
}

typedef struct {
    const void *values;
    int format;
} Side;

typedef PyObject *RowSummer(Side baseline, Side target, size_t rows, size_t width, double *row_sums);

/* Checks the arguments of a kernel that compares two tensors, and has `summed` fill `row_sums` float64s for each row. */
static inline PyObject *sum_two_sides(PyObject *arguments, int row_sums, RowSummer *summed)
{
    Py_buffer x, y, out;
    int x_format, y_format;
    if (!PyArg_ParseTuple(arguments, "y*iy*iw*", &x, &x_format, &y, &y_format, &out))
        return NULL;
    PyObject *result;
    Py_ssize_t count = count_of(&x, x_format), other = count_of(&y, y_format);
    Py_ssize_t rows = out.len / (Py_ssize_t)(row_sums * sizeof(double));
    if (count < 0 || other < 0)
        result = NULL;
    else if (count != other || !rows || count % rows || (uintptr_t)out.buf % sizeof(double))
        result = PyErr_Format(
            PyExc_ValueError, "both sides must have the same rows, and each row %d float64s to fill", row_sums);
    else
        result = summed((Side){x.buf, x_format}, (Side){y.buf, y_format}, rows, count / rows, out.buf);
    PyBuffer_Release(&x);
    PyBuffer_Release(&y);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *sums(PyObject *module, PyObject *arguments);

static PyMethodDef methods[] = {{"sums", sums, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

#include "module.h"

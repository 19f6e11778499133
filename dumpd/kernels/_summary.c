/* The sums behind a tensor's statistics. _summary.pyi gives the interface. A piece is one row of the fingerprint. */

#include "common.h"

enum { LANES = 16, LONG_BYTES = 1 << 20 };

typedef struct {
    float low[LANES], high[LANES];
    double total[LANES], squares[LANES], fingerprint[LANES];
    int64_t zeros[LANES];
} Sums;

/* A longer sum in float32 than a row's would round enough to pass for a difference. */
WITH_AVX2_WHERE_PRESENT static void add_row(
    Sums *restrict all, const float *restrict row, size_t count, const float *restrict weights, double row_weight)
{
    float low[LANES], high[LANES], total[LANES] = {0}, squares[LANES] = {0}, weighted[LANES] = {0};
    int32_t zeros[LANES] = {0};
    size_t start = 0;
    memcpy(low, all->low, sizeof low);
    memcpy(high, all->high, sizeof high);
#define ADD(lane)                                        \
    {                                                    \
        float value = row[start + lane];                 \
        low[lane] = LOWER(low[lane], value);             \
        high[lane] = HIGHER(high[lane], value);          \
        total[lane] += value;                            \
        squares[lane] += value * value;                  \
        weighted[lane] += value * weights[start + lane]; \
        zeros[lane] += value == 0;                       \
    }
    for (; start < count / LANES * LANES; start += LANES) {
        FETCH_A_PAGE_AHEAD(row + start);
        for (size_t lane = 0; lane < LANES; lane++) ADD(lane)
    }
    for (size_t lane = 0; lane < count % LANES; lane++) ADD(lane)
    for (size_t lane = 0; lane < LANES; lane++) {
        all->low[lane] = low[lane];
        all->high[lane] = high[lane];
        all->total[lane] += total[lane];
        all->squares[lane] += squares[lane];
        all->fingerprint[lane] += weighted[lane] * row_weight;
        all->zeros[lane] += zeros[lane];
    }
}

static PyObject *summed(const void *values, int format, size_t count, const float *weights, size_t first_row)
{
    Sums all = {0};
    float spare[PIECE];
    for (size_t lane = 0; lane < LANES; lane++) {
        all.low[lane] = INFINITY;
        all.high[lane] = -INFINITY;
    }
    /* Winning the GIL back can take longer than a short sum. */
    PyThreadState *paused = count * width_of(format) > LONG_BYTES ? PyEval_SaveThread() : NULL;
    for (size_t start = 0; start < count; start += PIECE) {
        size_t length = LOWER(count - start, (size_t)PIECE);
        const float *row = piece_of(values, format, start, length, spare);
        add_row(&all, row, length, weights, weights[PIECE + first_row + start / PIECE]);
    }
    if (paused)
        PyEval_RestoreThread(paused);
    for (size_t lane = 1; lane < LANES; lane++) {
        all.low[0] = LOWER(all.low[0], all.low[lane]);
        all.high[0] = HIGHER(all.high[0], all.high[lane]);
        all.total[0] += all.total[lane];
        all.squares[0] += all.squares[lane];
        all.fingerprint[0] += all.fingerprint[lane];
        all.zeros[0] += all.zeros[lane];
    }
    return Py_BuildValue(
        "dddddL", all.low[0], all.high[0], all.total[0], all.squares[0], all.fingerprint[0], (long long)all.zeros[0]);
}

static PyObject *checked(const Py_buffer *values, int format, const Py_buffer *weights, Py_ssize_t first_row)
{
    Py_ssize_t count = count_of(values, format), rows = weights->len / (Py_ssize_t)sizeof(float) - PIECE;
    if (count < 0)
        return NULL;
    if (first_row < 0 || first_row > rows || (count + PIECE - 1) / PIECE > rows - first_row)
        return PyErr_Format(PyExc_ValueError, "there must be a weight for each column and for each row");
    return summed(values->buf, format, count, weights->buf, first_row);
}

static PyObject *sums(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_buffer values, weights;
    Py_ssize_t first_row;
    int format;
    if (!PyArg_ParseTuple(arguments, "y*iy*n", &values, &format, &weights, &first_row))
        return NULL;
    PyObject *result = checked(&values, format, &weights, first_row);
    PyBuffer_Release(&values);
    PyBuffer_Release(&weights);
    return result;
}

MODULE(_summary)

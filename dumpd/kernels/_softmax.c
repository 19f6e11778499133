/* The sums behind the distance between two softmaxes, row by row. _softmax.pyi gives the interface. */

#include "common.h"

enum { LANES = 8 };
enum { BASELINE_TOP, TARGET_TOP, MASS, SHIFT, CURVATURE, REACH, ROW_SUMS };

/* As MASKED_BELOW in bands.py. */
static const float MASKED_BELOW = -9000;
/* A smaller term cannot show beside the top one, and its products would be subnormal, which is slow. */
static const float LEAST_EXPONENT = -70;

static inline uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Without a branch, which would keep a loop from being vectorized. */
static inline float zero_if(int condition, float value) { return float_of(bits_of(value) & ((uint32_t)condition - 1)); }

/* exp(x) = power * (1 + rest + curve), for |x| < 87. Where x is small, curve is exp(x) - 1 - x to the last digit. */
typedef struct {
    float power, rest, curve;
} Exponential;

static inline Exponential exponential(float x)
{
    float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))));
    return (Exponential){float_of((bits_of(shifted) + 127) << 23), r, r * r * series};
}

WITH_AVX2_WHERE_PRESENT static float highest_of(const float *x, size_t count)
{
    float highs[LANES], high = -INFINITY;
    size_t start = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        highs[lane] = -INFINITY;
    for (; start < count / LANES * LANES; start += LANES) {
#pragma GCC unroll 1 /* Once unrolled, it is no longer vectorized. */
        for (size_t lane = 0; lane < LANES; lane++)
            highs[lane] = HIGHER(x[start + lane], highs[lane]);
    }
    for (; start < count; start++)
        high = HIGHER(x[start], high);
    for (size_t lane = 0; lane < LANES; lane++)
        high = HIGHER(highs[lane], high);
    return high;
}

/* The first place in a row that has its highest value. */
static size_t top_of(Side side, size_t first, size_t width, float *spare)
{
    float high = -INFINITY;
    size_t top = 0;
    for (size_t start = 0; start < width; start += PIECE) {
        size_t count = LOWER(width - start, (size_t)PIECE);
        const float *x = piece_of(side.values, side.format, first + start, count, spare);
        float own = highest_of(x, count);
        if (own > high)
            for (high = own, top = start; x[top - start] != own; top++) {}
    }
    return top;
}

WITH_AVX2_WHERE_PRESENT static void add_piece(
    double *restrict found, const float *restrict x, const float *restrict y, size_t count, float high, float offset)
{
    float masses[LANES] = {0}, shifts[LANES] = {0}, curvatures[LANES] = {0}, reaches[LANES] = {0};
    size_t start = 0;
#define ADD(lane)                                                                                        \
    {                                                                                                    \
        float left = x[start + lane], right = y[start + lane], below = left - high;                      \
        float gap = zero_if((left < MASKED_BELOW) & (right < MASKED_BELOW), right - left - offset);      \
        Exponential own = exponential(below), moved = exponential(gap);                                  \
        float mass = zero_if(below < LEAST_EXPONENT, own.power * (1 + (own.rest + own.curve)));          \
        masses[lane] += mass;                                                                            \
        shifts[lane] += mass * gap;                                                                      \
        float bend = moved.power - 1 + (moved.power * moved.rest - gap) + moved.power * moved.curve;     \
        curvatures[lane] += mass * bend;                                                                 \
        reaches[lane] = HIGHER(fabsf(gap), reaches[lane]);                                               \
    }
    for (; start < count / LANES * LANES; start += LANES) {
#pragma GCC unroll 1
        for (size_t lane = 0; lane < LANES; lane++) ADD(lane)
    }
    for (size_t lane = 0; lane < count % LANES; lane++) ADD(lane)
    for (size_t lane = 0; lane < LANES; lane++) {
        found[MASS] += masses[lane];
        found[SHIFT] += shifts[lane];
        found[CURVATURE] += curvatures[lane];
        found[REACH] = HIGHER(reaches[lane], found[REACH]);
    }
}

static void sum_row(Side baseline, Side target, size_t first, size_t width, double *found)
{
    float spares[2][PIECE];
    size_t top = top_of(baseline, first, width, spares[0]);
    float high = *piece_of(baseline.values, baseline.format, first + top, 1, spares[0]);
    float offset = *piece_of(target.values, target.format, first + top, 1, spares[1]) - high;
    memset(found, 0, ROW_SUMS * sizeof(double));
    found[BASELINE_TOP] = top;
    found[TARGET_TOP] = top_of(target, first, width, spares[1]);
    for (size_t start = first, end = first + width; start < end; start += PIECE) {
        size_t count = LOWER(end - start, (size_t)PIECE);
        const float *x = piece_of(baseline.values, baseline.format, start, count, spares[0]);
        add_piece(found, x, piece_of(target.values, target.format, start, count, spares[1]), count, high, offset);
    }
}

static PyObject *summed(Side baseline, Side target, size_t rows, size_t width, double *row_sums)
{
    if (!width)
        return PyErr_Format(PyExc_ValueError, "each row must have a value");
    for (size_t row = 0; row < rows; row++)
        sum_row(baseline, target, row * width, width, row_sums + row * ROW_SUMS);
    Py_RETURN_NONE;
}

static PyObject *sums(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    return sum_two_sides(arguments, ROW_SUMS, summed);
}

MODULE(_softmax)

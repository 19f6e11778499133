/* The sums behind the comparison of two tensors, row by row and in float64. _pair.pyi gives the interface. */

#include "common.h"

enum { LANES = 8, PARTS = 3, GAP = 2 };
enum { SQUARES = 0, VALUES = PARTS, SIZES = 2 * PARTS, ROW_SUMS = 3 * PARTS };

typedef struct {
    double low, high;
} Range;

/* Adds a piece of one part to its row's sums: of `x`, or of `x - y` where there is a `y`. */
__attribute__((always_inline)) static inline Range add_part(
    double *restrict part, const float *restrict x, const float *restrict y, size_t count)
{
    double squares[LANES] = {0}, values[LANES] = {0}, sizes[LANES] = {0}, lows[LANES], highs[LANES];
    size_t start = 0;
    for (size_t lane = 0; lane < LANES; lane++) {
        lows[lane] = INFINITY;
        highs[lane] = -INFINITY;
    }
#define ADD(lane)                                                                       \
    {                                                                                   \
        double value = y ? (double)x[start + lane] - y[start + lane] : x[start + lane]; \
        squares[lane] += value * value;                                                 \
        values[lane] += value;                                                          \
        sizes[lane] += fabs(value);                                                     \
        lows[lane] = LOWER(lows[lane], value);                                          \
        highs[lane] = HIGHER(highs[lane], value);                                       \
    }
    for (; start < count / LANES * LANES; start += LANES) {
        FETCH_A_PAGE_AHEAD(x + start);
#pragma GCC unroll 1 /* Once unrolled, it is no longer vectorized. */
        for (size_t lane = 0; lane < LANES; lane++) ADD(lane)
    }
    for (size_t lane = 0; lane < count % LANES; lane++) ADD(lane)
    Range range = {INFINITY, -INFINITY};
    for (size_t lane = 0; lane < LANES; lane++) {
        part[SQUARES] += squares[lane];
        part[VALUES] += values[lane];
        part[SIZES] += sizes[lane];
        range = (Range){LOWER(range.low, lows[lane]), HIGHER(range.high, highs[lane])};
    }
    return range;
}

WITH_AVX2_WHERE_PRESENT static void add_side(double *part, const float *x, size_t count, Range *all)
{
    Range range = add_part(part, x, NULL, count);
    *all = (Range){LOWER(all->low, range.low), HIGHER(all->high, range.high)};
}

/* Gives the largest gap. */
WITH_AVX2_WHERE_PRESENT __attribute__((nonnull)) static double add_gaps(
    double *part, const float *x, const float *y, size_t count)
{
    Range range = add_part(part, x, y, count);
    return HIGHER(-range.low, range.high);
}

static size_t place_of(double gap, const float *x, const float *y, size_t count)
{
    size_t at = 0;
    while (at + 1 < count && fabs((double)x[at] - y[at]) != gap)
        at++;
    return at;
}

static PyObject *summed(Side baseline, Side target, size_t rows, size_t width, double *row_sums)
{
    int is_one_side = baseline.values == target.values && baseline.format == target.format, is_finite = 1;
    Range ranges[2] = {{INFINITY, -INFINITY}, {INFINITY, -INFINITY}};
    double largest_gap = 0;
    size_t largest_gap_at = 0;
    float spares[2][PIECE];
    for (size_t row = 0; row < rows && is_finite; row++) {
        double *found = memset(row_sums + row * ROW_SUMS, 0, ROW_SUMS * sizeof(double));
        for (size_t start = row * width, end = start + width; start < end; start += PIECE) {
            size_t count = LOWER(end - start, (size_t)PIECE);
            const float *x = piece_of(baseline.values, baseline.format, start, count, spares[0]);
            add_side(found, x, count, ranges);
            if (is_one_side)
                continue;
            const float *y = piece_of(target.values, target.format, start, count, spares[1]);
            add_side(found + 1, y, count, ranges + 1);
            double gap = add_gaps(found + GAP, x, y, count);
            if (gap > largest_gap) {
                largest_gap = gap;
                largest_gap_at = start + place_of(gap, x, y, count);
            }
        }
        for (size_t sum = 0; is_one_side && sum < ROW_SUMS; sum += PARTS)
            found[sum + 1] = found[sum];
        is_finite = isfinite(found[SQUARES] + found[SQUARES + 1]);
    }
    if (!is_finite)
        Py_RETURN_NONE;
    Range first = ranges[0], second = ranges[!is_one_side];
    return Py_BuildValue(
        "(dd)(dd)dn", first.low, second.low, first.high, second.high, largest_gap, (Py_ssize_t)largest_gap_at);
}

static PyObject *sums(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    return sum_two_sides(arguments, ROW_SUMS, summed);
}

MODULE(_pair)

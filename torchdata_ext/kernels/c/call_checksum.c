/* HDF5's Fletcher-32 checksum, summed in lanes so that the compiler can use vectors. */
#include "call.h"

#include <string.h>

enum { LANES = 32, STEPS = 256 }; /* A lane's second sum stays below 2^32 for this many steps. */

/* Reduce as HDF5 does, by carrying around: only a sum of zeros gives 0. */
static uint64_t fold(uint64_t sum) { return sum ? (sum - 1) % 65535 + 1 : 0; }

static uint32_t fletcher32(const uint8_t *data, size_t size) {
    uint64_t first = 0, second = 0;
    while (size >= 2 * LANES) {
        size_t steps = size / (2 * LANES) < STEPS ? size / (2 * LANES) : STEPS;
        uint32_t sums[LANES] = {0}, sums_of_sums[LANES] = {0};
        for (size_t step = 0; step < steps; step++, data += 2 * LANES, size -= 2 * LANES)
            for (size_t lane = 0; lane < LANES; lane++) {
                uint16_t word;
                memcpy(&word, data + 2 * lane, 2);
                sums_of_sums[lane] += sums[lane] += word;
            }
        second += first * steps * LANES;
        for (size_t lane = 0; lane < LANES; lane++)
            first += sums[lane], second += (uint64_t)sums_of_sums[lane] * LANES - (uint64_t)sums[lane] * lane;
        first = fold(first), second = fold(second);
    }
    for (size_t k = 0; k < size; k += 2) second += first += data[k] | (k + 1 < size ? data[k + 1] << 8 : 0);
    /* HDF5's words are big-endian. Swapping the bytes of every word only swaps those of the sums. */
    return (uint32_t)__builtin_bswap16(fold(second)) << 16 | __builtin_bswap16(fold(first));
}

PyObject *call_fletcher32(PyObject *self, PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    PyThreadState *state = PyEval_SaveThread();
    uint32_t sum = fletcher32(data.buf, data.len);
    PyEval_RestoreThread(state);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLong(sum);
}

/* Copying a batch's rows out of the slots of a cache, if the cache has them all. */
#include "call.h"

#include <stdlib.h>

typedef struct {
    Py_buffer sources, rows, firsts, slot_of, used_at, memory, out;
    Py_ssize_t band_rows, clock;
    size_t count;
} Lookup;

/* Write where each row lies in memory, and note that its slot is used. Return 0 at a row that has no slot. */
static int find(const Lookup *call, int64_t *places) {
    const uint64_t *sources = call->sources.buf, *rows = call->rows.buf, *firsts = call->firsts.buf;
    const uint64_t *slot_of = call->slot_of.buf, slots = call->used_at.len / 8, size = call->out.len / call->count;
    for (size_t k = 0; k < call->count; k++) {
        if (sources[k] >= (size_t)call->firsts.len / 8) return 0;
        uint64_t key = firsts[sources[k]] + rows[k] / call->band_rows;
        if (key >= (size_t)call->slot_of.len / 8 || slot_of[key] >= slots) return 0;
        ((int64_t *)call->used_at.buf)[slot_of[key]] = call->clock;
        places[k] = slot_of[key] * (call->memory.len / slots) + rows[k] % call->band_rows * size;
    }
    return 1;
}

static int is_valid(const Lookup *call) {
    size_t slots = call->used_at.len / 8, band_bytes;
    return require(call->count && holds(&call->sources, call->count, 8, 8) && holds(&call->rows, call->count, 8, 8) &&
                       holds(&call->firsts, call->firsts.len / 8, 8, 8) && holds(&call->used_at, slots, 8, 8) &&
                       holds(&call->slot_of, call->slot_of.len / 8, 8, 8),
                   "Sources, rows, firsts, slots and times must be int64, with a row for each source.") &&
           require(call->band_rows > 0 && call->out.len && call->out.len % call->count == 0 &&
                       !__builtin_mul_overflow(call->band_rows, call->out.len / call->count, &band_bytes) &&
                       (!slots || band_bytes <= call->memory.len / slots),
                   "out must have a row for each source, and a slot must hold a band of such rows.");
}

PyObject *call_cached_rows(PyObject *self, PyObject *args) {
    Lookup call;
    int level;
    if (!PyArg_ParseTuple(args, "iy*y*y*ny*w*ny*w*", &level, &call.sources, &call.rows, &call.firsts, &call.band_rows,
                          &call.slot_of, &call.used_at, &call.clock, &call.memory, &call.out))
        return NULL;
    call.count = call.rows.len / 8;
    const Loops *loops = loops_for(level);
    PyObject *result = NULL;
    if (loops && is_valid(&call)) {
        int64_t *places = malloc(call.rows.len);
        PyThreadState *state = PyEval_SaveThread();
        int found = places && find(&call, places);
        if (found) loops->pieces(call.memory.buf, places, call.count, call.out.len / call.count, call.out.buf, 0);
        PyEval_RestoreThread(state);
        result = places ? PyBool_FromLong(found) : PyErr_NoMemory();
        free(places);
    }
    PyBuffer_Release(&call.sources), PyBuffer_Release(&call.rows), PyBuffer_Release(&call.firsts);
    PyBuffer_Release(&call.slot_of), PyBuffer_Release(&call.used_at);
    PyBuffer_Release(&call.memory), PyBuffer_Release(&call.out);
    return result;
}

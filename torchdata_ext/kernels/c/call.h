/* What each function of the module does with its arguments. */
#pragma once
#include <Python.h>

#include "guard.h"
#include "loops.h"

/* Return the loops for an instruction set, counted from 0, or raise if this processor lacks it. */
const Loops *loops_for(int level);

/* Raise ValueError unless the condition holds, and return whether it does. */
static inline int require(int condition, const char *text) {
    if (!condition) PyErr_SetString(PyExc_ValueError, text);
    return condition;
}

/* Tell whether a buffer is exactly `count` items of `size` bytes, and starts on a multiple of `alignment`. */
static inline int holds(const Py_buffer *buffer, size_t count, size_t size, size_t alignment) {
    size_t total;
    return !__builtin_mul_overflow(count, size, &total) && total == (size_t)buffer->len &&
           (!total || (uintptr_t)buffer->buf % alignment == 0);
}

/* Run a loop that shares its work among however many threads enter it, and return None. Raise EOFError if its source is
 * a mapped file that has lost its end. */
static inline PyObject *run_shared(void (*work)(void *), void *argument, int threads) {
    if (run_guarded(work, argument, threads)) Py_RETURN_NONE;
    return PyErr_Format(PyExc_EOFError, "A mapped file was truncated, or its disk failed.");
}

/* Do the same on this thread alone. */
static inline PyObject *run(void (*work)(void *), void *argument) { return run_shared(work, argument, 1); }

PyObject *call_unchanged(PyObject *, PyObject *);
PyObject *call_plan(PyObject *, PyObject *), *call_features(PyObject *, PyObject *), *call_pcm(PyObject *, PyObject *);
PyObject *call_pieces(PyObject *, PyObject *), *call_rows(PyObject *, PyObject *), *call_place(PyObject *, PyObject *);
PyObject *call_boxes(PyObject *, PyObject *), *call_densify(PyObject *, PyObject *);
PyObject *call_cached_rows(PyObject *, PyObject *), *call_fletcher32(PyObject *, PyObject *);

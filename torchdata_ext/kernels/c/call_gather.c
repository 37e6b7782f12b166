/* Finding and checking the place of each piece of a batch, for the loop that copies them. */
#include "call.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { GROUP = 512 }; /* Places are worked out on the stack, this many at a time. */
enum { SHARE = 256 << 10 }; /* Threads take about this many bytes at a time, so that they end together. */

/* Mapped files side by side. File k has `extents[2k + 1]` bytes from `extents[2k]` on, and none until it is mapped. */
typedef struct { Py_buffer memory, extents; } Space;

/* Return where a piece of a file lies in memory, or -1 unless all of it is there. */
static int64_t place_of(const Space *space, uint64_t file, uint64_t offset, uint64_t size) {
    if (file >= (size_t)space->extents.len / 16) return -1;
    const uint64_t *extent = (const uint64_t *)space->extents.buf + 2 * file;
    uint64_t start = extent[0], length = extent[1], total = space->memory.len;
    int inside = start <= total && length <= total - start && offset <= length && size <= length - offset;
    return inside ? (int64_t)(start + offset) : -1;
}

static int is_int64(const Py_buffer *buffer, size_t count) { return holds(buffer, count, 8, 8); }

/* A column's piece for source s and row r starts at `offsets[s] + r * row_bytes` in `files[s]`. */
typedef struct {
    Space space;
    Py_buffer files, offsets, out;
    Py_ssize_t row_bytes;
    int stream;
    Interleave share; /* All 0 if it has `out` to itself. */
} Column;

static int parse_column(PyObject *description, PyObject *out, Column *column) {
    PyObject *both = PyTuple_Pack(2, description, out);
    int parsed = both && PyArg_ParseTuple(both, "(y*y*y*y*np(nnn))w*", &column->space.memory, &column->space.extents,
                                          &column->files, &column->offsets, &column->row_bytes, &column->stream,
                                          &column->share.start, &column->share.run, &column->share.turn, &column->out);
    Py_XDECREF(both);
    return parsed;
}

static void release_column(Column *column) {
    PyBuffer_Release(&column->space.memory), PyBuffer_Release(&column->space.extents);
    PyBuffer_Release(&column->files), PyBuffer_Release(&column->offsets), PyBuffer_Release(&column->out);
}

static int check_column(const Column *column, size_t count) {
    size_t sources = column->files.len / 8;
    Interleave share = column->share;
    return require(is_int64(&column->files, sources) && is_int64(&column->offsets, sources) &&
                       holds(&column->space.extents, column->space.extents.len / 16, 16, 8),
                   "Files, offsets and extents must be int64, with an offset for each file.") &&
           require(count && column->out.len && column->out.len % count == 0, "out must have a row for each piece.") &&
           require(!share.turn || (0 < share.run && share.run <= share.turn && 0 <= share.start &&
                                   share.start <= share.turn - share.run && column->out.len / count % share.turn == 0),
                   "A run must lie within its turn, and a row of out must have whole turns.");
}

static size_t piece_bytes(const Column *column, size_t count) {
    size_t row = column->out.len / count;
    return column->share.turn ? row / column->share.turn * column->share.run : row;
}

typedef struct {
    const Loops *loops;
    Column *columns;
    size_t count, column_count;
    const int64_t *indices, *runs; /* For each run, its end among the samples; then its base; then its source. */
    size_t run_count;
    uint64_t stride;
    int64_t *sources, *rows; /* NULL if piece k is simply source k. */
    atomic_uchar *touched; /* A flag for each file of the first column. */
    int threads;
    size_t step;
    atomic_size_t next; /* The first of the `step` samples that a thread will take next. */
    atomic_int incomplete;
} Gather;

static int locate(const Gather *call, size_t first, size_t count) {
    const int64_t *ends = call->runs, *bases = ends + call->run_count, *sources = bases + call->run_count;
    for (size_t k = first; k < first + count; k++) {
        int64_t index = call->indices[k];
        if (index < 0 || index >= ends[call->run_count - 1]) return 0;
        size_t run = 0;
        for (size_t left = call->run_count; left > 1; left -= left / 2) /* No branch, since none could be foreseen. */
            run += ends[run + left / 2 - 1] <= index ? left / 2 : 0;
        call->sources[k] = sources[run];
        call->rows[k] = (uint64_t)bases[run] + index * call->stride;
    }
    return 1;
}

static int copy_column(const Gather *call, const Column *column, size_t first, size_t count) {
    const uint64_t *files = column->files.buf, *offsets = column->offsets.buf;
    size_t size = piece_bytes(column, call->count);
    int64_t places[GROUP];
    for (size_t k = 0; k < count; k++) {
        uint64_t source = call->sources ? (uint64_t)call->sources[first + k] : first + k;
        if (source >= (size_t)column->files.len / 8) return 0;
        uint64_t file = files[source], row = call->rows ? call->rows[first + k] : 0;
        places[k] = place_of(&column->space, file, offsets[source] + row * column->row_bytes, size);
        if (places[k] < 0) return 0;
        if (column == call->columns) atomic_store_explicit(call->touched + file, 1, memory_order_relaxed);
    }
    const uint8_t *memory = column->space.memory.buf;
    uint8_t *out = (uint8_t *)column->out.buf + first * (column->out.len / call->count);
    if (column->share.turn) call->loops->interleaved(memory, places, count, size, out, column->stream, column->share);
    else call->loops->pieces(memory, places, count, size, out, column->stream);
    return 1;
}

static void do_gather(void *argument) {
    Gather *call = argument;
    for (size_t first; !call->incomplete && (first = atomic_fetch_add(&call->next, call->step)) < call->count;) {
        size_t count = call->count - first < call->step ? call->count - first : call->step;
        int complete = !call->indices || locate(call, first, count);
        for (size_t k = 0; complete && k < call->column_count; k++)
            complete = copy_column(call, call->columns + k, first, count);
        if (!complete) call->incomplete = 1;
    }
}

/* Gather, and return a list of the files that the first column read, or None if anything lay out of bounds. */
static PyObject *gather(Gather *call) {
    size_t sample_bytes = 0;
    for (size_t k = 0; k < call->column_count; k++) {
        if (!check_column(call->columns + k, call->count)) return NULL;
        sample_bytes += piece_bytes(call->columns + k, call->count);
    }
    call->step = sample_bytes > SHARE / GROUP ? SHARE / (sample_bytes + 1) + 1 : GROUP;
    size_t files = call->columns[0].space.extents.len / 16;
    if (!(call->touched = calloc(files + 1, 1))) return PyErr_NoMemory();
    PyObject *result = run_shared(do_gather, call, call->threads);
    if (result && !call->incomplete) {
        Py_DECREF(result);
        result = PyList_New(0);
        for (size_t file = 0; result && file < files; file++) {
            if (!call->touched[file]) continue;
            PyObject *number = PyLong_FromSize_t(file);
            if (!number || PyList_Append(result, number)) Py_CLEAR(result);
            Py_XDECREF(number);
        }
    }
    free(call->touched);
    return result;
}

PyObject *call_pieces(PyObject *self, PyObject *args) {
    Column column;
    Gather call = {.columns = &column, .column_count = 1};
    PyObject *description, *out;
    int level;
    if (!PyArg_ParseTuple(args, "iOOi", &level, &description, &out, &call.threads) ||
        !(call.loops = loops_for(level)) || !parse_column(description, out, &column))
        return NULL;
    call.count = column.files.len / 8;
    PyObject *result = gather(&call);
    release_column(&column);
    return result;
}

static PyObject *gather_columns(Gather *call, PyObject *descriptions, PyObject *outs) {
    size_t count = PyList_Size(descriptions);
    if (!require(count && count == (size_t)PyList_Size(outs), "Each column needs one output.")) return NULL;
    if (!(call->columns = malloc(count * sizeof(Column)))) return PyErr_NoMemory();
    size_t k = 0;
    for (; k < count; k++) {
        PyObject *description = PyList_GetItem(descriptions, k), *out = PyList_GetItem(outs, k);
        if (!description || !out || !parse_column(description, out, call->columns + k)) break;
    }
    call->column_count = k;
    PyObject *result = k == count ? gather(call) : NULL;
    while (k) release_column(call->columns + --k);
    free(call->columns);
    return result;
}

PyObject *call_rows(PyObject *self, PyObject *args) {
    Py_buffer indices, runs, sources, rows;
    PyObject *descriptions, *outs;
    Py_ssize_t stride;
    int level, threads;
    if (!PyArg_ParseTuple(args, "iy*y*nO!O!w*w*i", &level, &indices, &runs, &stride, &PyList_Type, &descriptions,
                          &PyList_Type, &outs, &sources, &rows, &threads))
        return NULL;
    Gather call = {.loops = loops_for(level), .count = indices.len / 8, .indices = indices.buf, .runs = runs.buf,
                   .run_count = runs.len / 24, .stride = stride, .sources = sources.buf, .rows = rows.buf,
                   .threads = threads};
    int valid = call.loops && require(call.run_count && is_int64(&runs, 3 * call.run_count) &&
                                          is_int64(&indices, call.count) && is_int64(&sources, call.count) &&
                                          is_int64(&rows, call.count),
                                      "Runs, indices, sources and rows must be int64, in sizes that agree.");
    PyObject *result = valid ? gather_columns(&call, descriptions, outs) : NULL;
    PyBuffer_Release(&indices), PyBuffer_Release(&runs), PyBuffer_Release(&sources), PyBuffer_Release(&rows);
    return result;
}

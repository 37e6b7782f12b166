/* Asking many open files at once whether they have changed. In Python each answer costs six times its system call. */
#include "call.h"

#include <string.h>
#include <sys/stat.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

typedef struct {
    int64_t fd, size, modified_seconds, modified_ns, changed_seconds, changed_ns, links;
    double due;
} Record;

static int still_holds(const Record *record, double now) {
    struct stat status;
    return now <= record->due && fstat(record->fd, &status) == 0 && status.st_size == record->size &&
           status.st_mtim.tv_sec == record->modified_seconds && status.st_mtim.tv_nsec == record->modified_ns &&
           status.st_ctim.tv_sec == record->changed_seconds && status.st_ctim.tv_nsec == record->changed_ns &&
           (int64_t)status.st_nlink == record->links;
}

/* Copy the record of each key's file, and hold the file so that no other thread closes it. Return 0 if a key has none,
 * or on an error. */
static int look_up(PyObject *kept, PyObject *keys, Py_ssize_t count, PyObject *held, Record *records) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("record"))) return 0;
    for (Py_ssize_t k = 0; k < count; k++) {
        PyObject *key = Py_XNewRef(PyList_GetItem(keys, k));
        PyObject *file = key ? Py_XNewRef(PyDict_GetItemWithError(kept, key)) : NULL;
        Py_XDECREF(key);
        if (!file || PyTuple_SetItem(held, k, file)) return 0;
        PyObject *record = PyObject_GetAttr(file, name);
        int valid = record && require(PyBytes_Check(record) && PyBytes_Size(record) == sizeof(Record),
                                      "A record must be 64 bytes.");
        if (valid) memcpy(records + k, PyBytes_AsString(record), sizeof(Record));
        Py_XDECREF(record);
        if (!valid) return 0;
    }
    return 1;
}

PyObject *call_unchanged(PyObject *self, PyObject *args) {
    PyObject *kept, *keys;
    double now;
    if (!PyArg_ParseTuple(args, "O!O!d", &PyDict_Type, &kept, &PyList_Type, &keys, &now)) return NULL;
    Py_ssize_t count = PyList_Size(keys);
    PyObject *held = PyTuple_New(count);
    if (!held) return NULL;
    Record *records = PyMem_Calloc(count + 1, sizeof(Record));
    if (!records) PyErr_NoMemory();
    int all = records && look_up(kept, keys, count, held, records);
    if (all) {
        PyThreadState *state = PyEval_SaveThread();
        for (Py_ssize_t k = 0; all && k < count; k++) all = still_holds(records + k, now);
        PyEval_RestoreThread(state);
    }
    PyMem_Free(records);
    Py_DECREF(held);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(all);
}

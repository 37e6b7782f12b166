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

PyObject *call_unchanged(PyObject *self, PyObject *args) {
    Py_buffer records;
    double now;
    if (!PyArg_ParseTuple(args, "y*d", &records, &now)) return NULL;
    int valid = require(records.len % sizeof(Record) == 0, "The last record is not whole."), all = valid;
    PyThreadState *state = PyEval_SaveThread();
    for (Py_ssize_t offset = 0; all && offset < records.len; offset += sizeof(Record)) {
        Record record;
        memcpy(&record, (const char *)records.buf + offset, sizeof record);
        all = still_holds(&record, now);
    }
    PyEval_RestoreThread(state);
    PyBuffer_Release(&records);
    return valid ? PyBool_FromLong(all) : NULL;
}

/* The extension module. _compiled.pyi describes its functions. */
#include "call.h"

static int best_level(void) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    return 1 + (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"));
#else
    return 0;
#endif
}

const Loops *loops_for(int level) {
    if (!require(level >= 0 && level <= best_level(), "This processor lacks that instruction set.")) return NULL;
#ifdef __x86_64__
    if (level) return level == 1 ? &avx2_loops : &avx512_loops;
#endif
    return &baseline_loops;
}

static PyMethodDef functions[] = {
    {"unchanged", call_unchanged, METH_VARARGS, NULL},
    {"plan", call_plan, METH_VARARGS, NULL},
    {"features", call_features, METH_VARARGS, NULL},
    {"pcm", call_pcm, METH_VARARGS, NULL},
    {"pieces", call_pieces, METH_VARARGS, NULL},
    {"rows", call_rows, METH_VARARGS, NULL},
    {"place", call_place, METH_VARARGS, NULL},
    {"boxes", call_boxes, METH_VARARGS, NULL},
    {"cached_rows", call_cached_rows, METH_VARARGS, NULL},
    {"fletcher32", call_fletcher32, METH_VARARGS, NULL},
    {"densify", call_densify, METH_VARARGS, NULL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_size = -1, .m_methods = functions};

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "The kernels need a little-endian 64-bit processor. The package works without them."
#endif

PyMODINIT_FUNC PyInit__compiled(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "BEST_LEVEL", best_level()) ||
                   PyModule_AddIntMacro(module, MAX_WINDOW) || PyModule_AddIntMacro(module, MAX_ITEM)))
        Py_CLEAR(module);
    prepare_guard();
    return module;
}

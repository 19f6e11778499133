/* Makes a Python module of the `methods` that were defined before this file was included. */

static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    /* Or the import would turn the served process's GIL on. */
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

#define MODULE(name)                                                                                              \
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = #name, .m_methods = methods, .m_slots = slots}; \
    PyMODINIT_FUNC PyInit_##name(void) { return PyModuleDef_Init(&module); }

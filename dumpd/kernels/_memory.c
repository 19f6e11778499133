/* Finds where a CPU tensor's bytes lie, through DLPack's exchange API.

It is the twin of `plain_memory` in agent/staging/snapshot.py, which asks torch a dozen questions about each tensor. */

#include <Python.h>
#include <stdint.h>

/* The layouts that version 1 of DLPack fixes, as far as they are read here. */
typedef struct {
    char *data;
    int32_t device_type, device_id, dimensions;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Description;

typedef struct {
    uint32_t major, minor;
    void *unused[4];
    int (*describe)(PyObject *tensor, Description *description);
} Exchange;

/* The members of the tuple that `finder` is given. */
enum { CAPSULE, DTYPE_NAMES, IS_NEGATED, STORAGE_OF, START_OF, SIZE_OF, MEMBERS };

static const Exchange *exchange;
static PyObject *is_cpu;

/* The tensor's size in bytes, or 0 unless its elements follow each other in row-major order. */
static size_t contiguous_size(const Description *tensor)
{
    int64_t count = 1;
    for (int axis = tensor->dimensions - 1; axis >= 0; axis--) {
        if (!tensor->strides || (tensor->shape[axis] != 1 && tensor->strides[axis] != count))
            return 0;
        count *= tensor->shape[axis];
    }
    return count * (tensor->bits / 8);
}

/* What the method gives, or 0 if it raises. */
static size_t number_from(PyObject *method, PyObject *object)
{
    PyObject *result = PyObject_CallOneArg(method, object);
    size_t number = result ? PyLong_AsSize_t(result) : 0;
    Py_XDECREF(result);
    return PyErr_Occurred() ? 0 : number;
}

static PyObject *shape_of(const Description *tensor)
{
    PyObject *shape = PyTuple_New(tensor->dimensions);
    for (int axis = 0; shape && axis < tensor->dimensions; axis++) {
        PyObject *size = PyLong_FromLongLong(tensor->shape[axis]);
        if (size)
            PyTuple_SET_ITEM(shape, axis, size);
        else
            Py_CLEAR(shape);
    }
    return shape;
}

/* FSDP frees and shrinks storages, and reading past the end of one would crash the process. */
static int lies_in_storage(PyObject **given, PyObject *tensor, uintptr_t address, size_t size)
{
    PyObject *storage = PyObject_CallOneArg(given[STORAGE_OF], tensor);
    uintptr_t start = storage ? number_from(given[START_OF], storage) : 0;
    int is_inside = start && start <= address && address + size <= start + number_from(given[SIZE_OF], storage);
    Py_XDECREF(storage);
    return is_inside;
}

static PyObject *find(PyObject *members, PyObject *tensor)
{
    PyObject **given = PySequence_Fast_ITEMS(members), *result = NULL;
    Description found;
    size_t size;
    /* This is asked first, since describing a lazy device's tensor could make that device run. */
    PyObject *answer = PyObject_GetAttr(tensor, is_cpu);
    int is_on_host = answer == Py_True;
    Py_XDECREF(answer);
    if (!is_on_host || exchange->describe(tensor, &found) || found.lanes != 1 || !(size = contiguous_size(&found)))
        goto done;
    PyObject *key = PyLong_FromLong(found.code << 8 | found.bits);
    PyObject *dtype = key ? PyDict_GetItemWithError(given[DTYPE_NAMES], key) : NULL;
    Py_XDECREF(key);
    char *data = found.data + found.byte_offset;
    /* The description points into the tensor, so it is read before any call that could let another thread run. */
    PyObject *shape = dtype ? shape_of(&found) : NULL;
    if (shape && !number_from(given[IS_NEGATED], tensor) && !PyErr_Occurred() &&
        lies_in_storage(given, tensor, (uintptr_t)data, size))
        result = Py_BuildValue("NNOO", PyLong_FromVoidPtr(data), PyMemoryView_FromMemory(data, size, PyBUF_READ), dtype,
            shape);
    Py_XDECREF(shape);
done:
    if (result)
        return result;
    /* The caller's general path meets the same error, and words it. */
    PyErr_Clear();
    Py_RETURN_NONE;
}

static PyMethodDef find_method = {"find", find, METH_O, NULL};

static PyObject *finder(PyObject *module, PyObject *members)
{
    if (PyTuple_GET_SIZE(members) != MEMBERS || !PyDict_Check(PyTuple_GET_ITEM(members, DTYPE_NAMES)))
        return PyErr_Format(PyExc_TypeError, "it takes a capsule, a dict and four methods");
    const Exchange *offered = PyCapsule_GetPointer(PyTuple_GET_ITEM(members, CAPSULE), "dlpack_exchange_api");
    if (!offered)
        return NULL;
    if (offered->major != 1 || !offered->describe)
        Py_RETURN_NONE;
    exchange = offered;
    is_cpu = PyUnicode_InternFromString("is_cpu");
    return is_cpu ? PyCFunction_New(&find_method, members) : NULL;
}

static PyMethodDef methods[] = {{"finder", finder, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

#include "module.h"

MODULE(_memory)

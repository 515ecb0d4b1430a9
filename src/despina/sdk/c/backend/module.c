/* The Python module through which a worker drives this library. runtime/backends/compiled/library.py loads it. */

#include "backend.h"

PyObject* describe_error(Error* error) {
  return Py_BuildValue("(iy)", (int)TRITONSERVER_ErrorCode(error), TRITONSERVER_ErrorMessage(error));
}

static PyObject* take_error(PyObject* self, PyObject* address) {
  (void)self;
  Error* error = PyLong_AsVoidPtr(address);
  PyObject* described = describe_error(error);
  TRITONSERVER_ErrorDelete(error);
  return described;
}

static PyMethodDef functions[] = {
    {"open_model", open_model, METH_VARARGS, NULL},
    {"read_attributes", read_attributes, METH_NOARGS, NULL},
    {"new_instance", new_instance, METH_VARARGS, NULL},
    {"execute", execute_batch, METH_VARARGS, NULL},
    {"take_error", take_error, METH_O, NULL},
    {"respond", hand_over_response, METH_VARARGS, NULL},
    {"release", hand_back_request, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "libtritonserver", .m_size = -1, .m_methods = functions};

TRITONSERVER_DECLSPEC PyObject* DESPINA_MakeModule(void) {
  if (!(bridge = PyImport_ImportModule("despina.runtime.backends.compiled.server"))) return NULL;
  PyObject* module = PyModule_Create(&definition);
  PyObject* version = PyUnicode_FromFormat("%d.%d", TRITONBACKEND_API_VERSION_MAJOR, TRITONBACKEND_API_VERSION_MINOR);
  if (module && PyModule_AddObjectRef(module, "api_version", version) < 0) Py_CLEAR(module);
  Py_XDECREF(version);
  return module;
}

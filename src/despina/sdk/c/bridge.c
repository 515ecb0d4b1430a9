/* Enters Python from any thread, and turns its exceptions into errors. */

#include "internal.h"

PyObject* bridge;

static pthread_once_t key_made = PTHREAD_ONCE_INIT;
static pthread_key_t kept_state;

static void delete_kept_state(void* state) {
  if (!Py_IsInitialized()) return;
  PyEval_RestoreThread(state);
  PyThreadState_Clear(state);
  PyThreadState_DeleteCurrent();
}

static void make_key(void) { pthread_key_create(&kept_state, delete_kept_state); }

PyGILState_STATE enter_python(void) {
  /* Python would make and delete a thread's state for each call, which costs more than the call. */
  if (!PyGILState_GetThisThreadState()) {
    pthread_once(&key_made, make_key);
    PyGILState_Ensure();
    pthread_setspecific(kept_state, PyEval_SaveThread());
  }
  return PyGILState_Ensure();
}

Error* take_exception(void) {
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (traceback) PyException_SetTraceback(exception, traceback);
  PyObject* described = bridge ? PyObject_CallMethod(bridge, "describe", "O", exception) : NULL;
  int code;
  const char* message;
  Error* error;
  if (described && PyArg_ParseTuple(described, "iy", &code, &message)) {
    error = TRITONSERVER_ErrorNew((TRITONSERVER_Error_Code)code, message);
  } else {
    PyErr_Clear();
    PyObject* text = PyObject_ASCII(exception);
    error = TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_INTERNAL, text ? PyUnicode_AsUTF8(text) : "an exception");
    Py_XDECREF(text);
    PyErr_Clear();
  }
  Py_XDECREF(described);
  Py_XDECREF(type);
  Py_XDECREF(exception);
  Py_XDECREF(traceback);
  return error;
}

Error* leave_python(PyGILState_STATE gil, PyObject* result) {
  Error* error = result ? NULL : take_exception();
  Py_XDECREF(result);
  PyGILState_Release(gil);
  return error;
}

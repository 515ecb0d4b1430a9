/* Starts and stops an embedded server, and its interpreter.
 *
 * DESPINA_PYTHON is the one that Despina is installed in: `despina sdk` defines it.
 */

#include "internal.h"

#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;

static PyMethodDef callbacks[] = {
    {"respond", hand_over_response, METH_VARARGS, NULL},
    {"release", hand_back_request, METH_O, NULL},
};

/* Makes Python's symbols global, as extension modules expect. They are not if this library was loaded by dlopen. */
static void expose_python(void) {
  Dl_info library;
  if (dladdr((void*)&PyType_Type, &library)) dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
}

static PyStatus initialize(void) {
  PyPreConfig early;
  PyPreConfig_InitPythonConfig(&early);
  early.configure_locale = early.parse_argv = 0;
  early.utf8_mode = 1;
  PyStatus status = Py_PreInitialize(&early);
  if (PyStatus_Exception(status)) return status;

  PyConfig config;
  PyConfig_InitPythonConfig(&config);
  config.install_signal_handlers = config.configure_c_stdio = config.parse_argv = 0;
  config.buffered_stdio = 0; /* it is never finalized, so nothing would flush them */
  status = PyConfig_SetBytesString(&config, &config.executable, DESPINA_PYTHON);
  if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
  PyConfig_Clear(&config);
  return status;
}

static Error* start_interpreter(void) {
  if (access(DESPINA_PYTHON, X_OK)) {
    return failure(TRITONSERVER_ERROR_UNAVAILABLE,
                   "libdespina was built for %s, which is gone; run `despina sdk` again", DESPINA_PYTHON);
  }
  expose_python();
  /* Importing `signal` takes SIGINT, whatever the config says. */
  struct sigaction interrupt;
  sigaction(SIGINT, NULL, &interrupt);
  PyStatus status = initialize();
  if (!PyStatus_Exception(status)) {
    Py_XDECREF(PyImport_ImportModule("signal"));
    PyErr_Clear();
    PyEval_SaveThread();
  }
  sigaction(SIGINT, &interrupt, NULL);
  if (!PyStatus_Exception(status)) return NULL;
  return failure(TRITONSERVER_ERROR_INTERNAL, "cannot start %s: %s; check PYTHONHOME and PYTHONPATH", DESPINA_PYTHON,
                 status.err_msg ? status.err_msg : "it exited");
}

static Error* import_bridge(void) {
  PyGILState_STATE gil = enter_python();
  Error* error = NULL;
  if ((bridge = PyImport_ImportModule("despina.api.c.binding"))) {
    PyObject* result = PyObject_CallMethod(bridge, "connect", "iNN", BRIDGE_VERSION,
                                           PyCFunction_New(&callbacks[0], NULL), PyCFunction_New(&callbacks[1], NULL));
    if (!result) {
      error = take_exception();
      Py_CLEAR(bridge);
    }
    Py_XDECREF(result);
  } else {
    Error* cause = take_exception();
    error = failure(TRITONSERVER_ERROR_UNAVAILABLE, "%s cannot import Despina: %s; install it there", DESPINA_PYTHON,
                    TRITONSERVER_ErrorMessage(cause));
    TRITONSERVER_ErrorDelete(cause);
  }
  PyGILState_Release(gil);
  return error;
}

/* Starts the interpreter and imports binding.py, unless that is done. The interpreter lasts as long as the process. */
static Error* start_python(void) {
  static Error* fatal; /* an interpreter that has failed to start cannot be tried again */
  pthread_mutex_lock(&starting);
  if (!fatal && !Py_IsInitialized()) fatal = start_interpreter();
  Error* error = fatal ? TRITONSERVER_ErrorNew(TRITONSERVER_ErrorCode(fatal), TRITONSERVER_ErrorMessage(fatal)) : NULL;
  if (!error && !bridge) error = import_bridge();
  pthread_mutex_unlock(&starting);
  return error;
}

Error* TRITONSERVER_ServerNew(Server** server, Options* options) {
  REQUIRE(server);
  REQUIRE(options);
  *server = NULL;
  Error* error = start_python();
  if (error) return error;
  PyGILState_STATE gil = enter_python();
  PyObject* flags = PyList_New(0);
  for (size_t i = 0; flags && i < options->flag_count; i++) {
    PyObject* flag = PyBytes_FromString(options->flags[i]);
    if (!flag || PyList_Append(flags, flag) < 0) Py_CLEAR(flags);
    Py_XDECREF(flag);
  }
  PyObject* python = PyObject_CallMethod(bridge, "Server", "(N)", flags);
  if (python) {
    *server = new_server(python);
  } else {
    error = take_exception();
  }
  PyGILState_Release(gil);
  return error;
}

Error* TRITONSERVER_ServerStop(Server* server) {
  REQUIRE(server);
  return ask(server, NULL, "stop", "()");
}

Error* TRITONSERVER_ServerDelete(Server* server) {
  if (!server) return NULL;
  Error* error = ask(server, NULL, "close", "()");
  drop_server(server);
  return error;
}

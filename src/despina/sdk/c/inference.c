/* Sends a request, cancels it, and releases it to the program. */

#include "internal.h"

typedef PyObject* (*Convert)(const void* item);

static PyObject* tuple_of(const void* items, size_t count, size_t size, Convert convert) {
  PyObject* tuple = PyTuple_New((Py_ssize_t)count);
  for (size_t i = 0; tuple && i < count; i++) {
    PyObject* item = convert((const char*)items + i * size);
    if (item) {
      PyTuple_SET_ITEM(tuple, (Py_ssize_t)i, item);
    } else {
      Py_CLEAR(tuple);
    }
  }
  return tuple;
}

#define TUPLE_OF(items, count, convert) tuple_of(items, count, sizeof *(items), convert)

static PyObject* convert_size(const void* size) { return PyLong_FromLongLong(*(const int64_t*)size); }

static PyObject* convert_name(const void* name) { return PyUnicode_FromString(*(char* const*)name); }

static PyObject* convert_chunk(const void* item) {
  const Chunk* chunk = item;
  return Py_BuildValue("(NnL)", PyLong_FromVoidPtr((void*)chunk->base), (Py_ssize_t)chunk->size, (long long)chunk->gpu);
}

static PyObject* describe_input(const void* item) {
  const Input* input = item;
  return Py_BuildValue("(siN)", input->name, (int)input->datatype, TUPLE_OF(input->shape, input->rank, convert_size));
}

static PyObject* input_data(const void* item) {
  const Input* input = item;
  size_t size = 0;
  for (size_t i = 0; i < input->chunk_count; i++) {
    size += input->chunks[i].size;
    if (size >= LARGE_BYTES || input->chunks[i].gpu >= 0)
      return TUPLE_OF(input->chunks, input->chunk_count, convert_chunk);
  }
  PyObject* bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
  for (size_t i = 0, at = 0; bytes && i < input->chunk_count; at += input->chunks[i++].size) {
    memcpy(PyBytes_AS_STRING(bytes) + at, input->chunks[i].base, input->chunks[i].size);
  }
  return bytes;
}

/* These three are for the "O&" of Py_BuildValue. */

static PyObject* describe_request(void* given) {
  const Request* request = given;
  PyObject* inputs = TUPLE_OF(request->inputs, request->input_count, describe_input);
  PyObject* outputs = inputs ? TUPLE_OF(request->outputs, request->output_count, convert_name) : NULL;
  PyObject* correlation_id = !outputs                    ? NULL
                             : request->correlation_text ? PyUnicode_FromString(request->correlation_text)
                                                         : PyLong_FromUnsignedLongLong(request->correlation_id);
  return Py_BuildValue("(sLNN(INKK))", request->model, (long long)request->version, inputs, outputs, request->flags,
                       correlation_id, (unsigned long long)request->priority, (unsigned long long)request->timeout_us);
}

static PyObject* request_parameters(void* given) {
  const Request* request = given;
  return parameters_as_dict((const Parameter* const*)request->parameters, request->parameter_count);
}

static PyObject* request_data(void* given) {
  const Request* request = given;
  return TUPLE_OF(request->inputs, request->input_count, input_data);
}

Recipient* copy_recipient(const Recipient* original) {
  Recipient* copy = zeroed(1, sizeof *copy);
  copy->destination = original->destination;
  copy->server = hold_server(original->server);
  copy->version = original->version;
  replace_text(&copy->model, original->model);
  replace_text(&copy->id, original->id);
  return copy;
}

void free_recipient(Recipient* recipient) {
  drop_server(recipient->server);
  free(recipient->model);
  free(recipient->id);
  free(recipient);
}

Error* TRITONSERVER_ServerInferAsync(Server* server, Request* request, TRITONSERVER_InferenceTrace* trace) {
  REQUIRE(server);
  REQUIRE(request);
  if (trace) return failure(TRITONSERVER_ERROR_UNSUPPORTED, "trace must be NULL; use the flag --trace-config");
  if (request->server != server) return invalid("the request was made for another server");
  if (!request->destination.complete) return invalid("the request has no response callback; set one first");
  if (atomic_exchange(&request->is_in_flight, true)) {
    return invalid("the request has been sent already; it may be sent again once its release callback has been called");
  }
  request->is_cancelled = false;
  request->was_sent = true;
  Recipient* recipient =
      copy_recipient(&(Recipient){request->destination, server, request->model, request->version, request->id});

  PyGILState_STATE gil = enter_python();
  PyObject* call = PyObject_CallMethod(server->python, "prepare", "NNsO&O&O&", PyLong_FromVoidPtr(request),
                                       PyLong_FromVoidPtr(recipient), request->id, describe_request, request,
                                       request_parameters, request, request_data, request);
  request->call = Py_XNewRef(call);
  /* Once this has succeeded, callbacks may have deleted the request and the server. */
  PyObject* started = call ? PyObject_CallMethod(call, "start", NULL) : NULL;
  Error* error = started ? NULL : take_exception();
  if (error) {
    Py_CLEAR(request->call);
    request->is_in_flight = false;
    free_recipient(recipient);
  }
  Py_XDECREF(started);
  Py_XDECREF(call);
  PyGILState_Release(gil);
  return error;
}

Error* TRITONSERVER_InferenceRequestCancel(Request* request) {
  REQUIRE(request);
  if (!request->was_sent) return invalid("a request can be cancelled only once it has been sent");
  request->is_cancelled = true;
  PyGILState_STATE gil = enter_python();
  PyObject* call = Py_XNewRef(request->call);
  PyObject* result = call ? PyObject_CallMethod(call, "cancel_soon", NULL) : NULL;
  Error* error = call && !result ? take_exception() : NULL;
  Py_XDECREF(result);
  Py_XDECREF(call);
  PyGILState_Release(gil);
  return error;
}

void release_request(Request* request) {
  TRITONSERVER_InferenceRequestReleaseFn_t release = request->release;
  void* userp = request->release_userp;
  request->is_in_flight = false;
  if (release) release(request, TRITONSERVER_REQUEST_RELEASE_ALL, userp);
}

PyObject* hand_back_request(PyObject* self, PyObject* pointer) {
  (void)self;
  Request* request = PyLong_AsVoidPtr(pointer);
  Py_CLEAR(request->call);
  PyThreadState* state = PyEval_SaveThread();
  release_request(request);
  PyEval_RestoreThread(state);
  Py_RETURN_NONE;
}

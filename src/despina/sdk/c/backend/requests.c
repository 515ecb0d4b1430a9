/* Runs a batch: makes its requests from Python's, lends them to the backend, and collects the answers. */

#include "backend.h"

#include <errno.h>

typedef TRITONBACKEND_Input BackendInput;
typedef TRITONBACKEND_Request BackendRequest;
typedef TRITONBACKEND_Response BackendResponse;

/* ---- A request's life ---- */

BackendRequest* hold_request(BackendRequest* request) {
  atomic_fetch_add(&request->holders, 1);
  return request;
}

void drop_request(BackendRequest* request) {
  if (atomic_fetch_sub(&request->holders, 1) > 1) return;
  free_response(request->unflagged);
  free_tensors(request->states);
  PyGILState_STATE gil = enter_python();
  if (!request->has_ended) {
    PyObject* result = PyObject_CallMethod(request->batch, "abandon", "Ii", request->position, request->is_rescheduled);
    if (!result) TRITONSERVER_ErrorDelete(take_exception());
    Py_XDECREF(result);
  }
  Py_DECREF(request->batch);
  PyGILState_Release(gil);
  free(request);
}

/* Removes the batch or the backend as a holder. The inputs go with the second of them, whatever factories remain. */
static void drop_inputs(BackendRequest* request) {
  if (atomic_fetch_sub(&request->input_holders, 1) == 1) {
    while (request->parameter_count) TRITONSERVER_ParameterDelete(request->parameters[--request->parameter_count]);
    free(request->parameters);
    PyGILState_STATE gil = enter_python();
    while (request->input_count) {
      BackendInput* input = &request->inputs[--request->input_count];
      PyBuffer_Release(&input->view);
      free(input->aligned);
    }
    Py_CLEAR(request->source);
    PyGILState_Release(gil);
  }
  drop_request(request);
}

Error* TRITONBACKEND_RequestRelease(BackendRequest* request, uint32_t flags) {
  REQUIRE(request);
  if (request->is_released) return invalid("the request has been released already");
  if (flags & TRITONSERVER_REQUEST_RELEASE_RESCHEDULE) {
    if (request->has_ended || !atomic_compare_exchange_strong(&request->answer, &(BackendResponse*){NULL}, RESCHEDULED)) {
      return invalid("a request can be rescheduled only before its final response, and before "
                     "TRITONBACKEND_ModelInstanceExecute returns unless the model has iterative_sequence");
    }
    request->is_rescheduled = true;
  }
  Instance* instance = request->instance;
  request->is_released = true;
  drop_inputs(request);
  if (instance->is_iterative) sem_post(&instance->released);
  return NULL;
}

/* ---- Making requests. `CompiledInstance._describe` in instance.py gives the layout. ---- */

static bool read_input(BackendInput* input, PyObject* spec, PyObject* buffer) {
  if (PyObject_GetBuffer(buffer, &input->view, PyBUF_SIMPLE) < 0) return false;
  PyObject* shape = PyTuple_GET_ITEM(spec, 2);
  input->name = PyBytes_AS_STRING(PyTuple_GET_ITEM(spec, 0));
  input->datatype = (TRITONSERVER_DataType)PyLong_AsLong(PyTuple_GET_ITEM(spec, 1));
  input->shape = (const int64_t*)PyBytes_AS_STRING(shape);
  input->rank = (uint32_t)((size_t)PyBytes_GET_SIZE(shape) / sizeof *input->shape);
  input->attributes.size = (size_t)input->view.len;
  size_t element = TRITONSERVER_DataTypeByteSize(input->datatype);
  if (element && (uintptr_t)input->view.buf % element) input->aligned = copy_of(input->view.buf, input->attributes.size);
  return true;
}

static bool read_parameters(BackendRequest* request, PyObject* given) {
  PyObject *id, *parameters;
  if (!PyArg_ParseTuple(given, "OIKO", &id, &request->flags, &request->timeout_us, &parameters)) return false;
  if (PyBytes_Check(id)) {
    request->correlation_text = PyBytes_AS_STRING(id);
  } else {
    request->correlation_id = PyLong_AsUnsignedLongLongMask(id);
  }
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(parameters); i++) {
    PyObject* item = PyTuple_GET_ITEM(parameters, i);
    *(Parameter**)APPEND(request->parameters, request->parameter_count) =
        read_parameter(PyBytes_AS_STRING(PyTuple_GET_ITEM(item, 0)), PyTuple_GET_ITEM(item, 1));
  }
  return true;
}

/* Returns a request that the batch and the backend hold. If an exception is set, it lacks something. */
static BackendRequest* new_request(Instance* instance, PyObject* batch, PyObject* source) {
  PyObject *specs = PyTuple_GET_ITEM(source, 0), *buffers = PyTuple_GET_ITEM(source, 3);
  size_t count = (size_t)PyTuple_GET_SIZE(specs);
  BackendRequest* request = zeroed(1, sizeof *request + count * sizeof *request->inputs);
  request->instance = instance;
  request->batch = Py_NewRef(batch);
  request->holders = request->input_holders = 2;
  request->source = Py_NewRef(source);
  request->output_names = PyTuple_GET_ITEM(source, 1);
  request->id = PyBytes_AS_STRING(PyTuple_GET_ITEM(source, 2));
  request->position = (uint32_t)PyLong_AsLong(PyTuple_GET_ITEM(source, 5));
  for (size_t i = 0; i < count; i++, request->input_count++) {
    if (!read_input(&request->inputs[i], PyTuple_GET_ITEM(specs, i), PyList_GET_ITEM(buffers, i))) return request;
  }
  if (PyTuple_GET_ITEM(source, 4) != Py_None) read_parameters(request, PyTuple_GET_ITEM(source, 4));
  return request;
}

/* ---- Running a batch ---- */

/* Calls the backend, and waits for it to release an iterative sequence's requests, which it may yet reschedule. */
static Error* call_backend(Instance* instance, BackendRequest** requests, size_t count) {
  BackendRequest** lent = (BackendRequest**)copy_of(requests, count * sizeof *requests); /* it may write to these */
  instance->compute_start_ns = instance->compute_end_ns = 0;
  PyThreadState* state = PyEval_SaveThread();
  while (instance->is_iterative && !sem_trywait(&instance->released)) continue; /* left by a batch that failed */
  Error* error = instance->execute(instance, lent, (uint32_t)count);
  for (size_t i = 0; !error && instance->is_iterative && i < count; i++) {
    while (sem_wait(&instance->released) && errno == EINTR) continue;
  }
  PyEval_RestoreThread(state);
  free(lent);
  return error;
}

/* Takes a request out of its batch. Returns its response, True if it is rescheduled, or None if it goes on. */
static PyObject* take_outcome(BackendRequest* request, Error* batch_error) {
  BackendResponse* answer = atomic_exchange(&request->answer, BATCH_IS_OVER);
  bool is_answered = answer && answer != RESCHEDULED;
  PyObject* outcome = batch_error   ? describe_response(&(BackendResponse){.error = batch_error}, NULL)
                      : is_answered ? describe_response(answer, request->states)
                                    : Py_NewRef(answer ? Py_True : Py_None);
  if (!outcome) {
    BackendResponse failed = {.error = take_exception()};
    outcome = describe_response(&failed, NULL);
    TRITONSERVER_ErrorDelete(failed.error);
  }
  if (is_answered) free_response(answer);
  if (batch_error) {
    request->has_ended = true;
    if (!atomic_exchange(&request->is_released, true)) drop_inputs(request);
  }
  drop_inputs(request);
  return outcome;
}

/* Returns the requests' outcomes, and when the backend says that its inference began and ended. */
PyObject* execute_batch(PyObject* self, PyObject* arguments) {
  (void)self;
  PyObject *address, *batch, *sources;
  int verbose;
  if (!PyArg_ParseTuple(arguments, "OOO!p", &address, &batch, &PyList_Type, &sources, &verbose)) return NULL;
  is_verbose = verbose;
  Instance* instance = PyLong_AsVoidPtr(address);
  size_t count = (size_t)PyList_GET_SIZE(sources);
  PyObject* outcomes = PyList_New((Py_ssize_t)count);
  if (!outcomes) return NULL;
  BackendRequest** requests = zeroed(count, sizeof *requests);
  Error* error = NULL;
  for (size_t i = 0; i < count; i++) {
    requests[i] = new_request(instance, batch, PyList_GET_ITEM(sources, i));
    if (PyErr_Occurred()) {
      TRITONSERVER_ErrorDelete(error);
      error = take_exception();
    }
  }
  if (!error) error = call_backend(instance, requests, count);
  for (size_t i = 0; i < count; i++) PyList_SET_ITEM(outcomes, i, take_outcome(requests[i], error));
  TRITONSERVER_ErrorDelete(error);
  free(requests);
  if (PyErr_Occurred()) Py_CLEAR(outcomes);
  return Py_BuildValue("(NKK)", outcomes, instance->compute_start_ns, instance->compute_end_ns);
}

/* ---- Reading a request ---- */

GETTER(TRITONBACKEND_RequestId, BackendRequest, const char*, self->id)
GETTER(TRITONBACKEND_RequestFlags, BackendRequest, uint32_t, self->flags)
GETTER(TRITONBACKEND_InferenceRequestTimeoutMicroseconds, BackendRequest, uint64_t, self->timeout_us)
GETTER(TRITONBACKEND_RequestParameterCount, BackendRequest, uint32_t, (uint32_t)self->parameter_count)
GETTER(TRITONBACKEND_RequestInputCount, BackendRequest, uint32_t, (uint32_t)self->input_count)
GETTER(TRITONBACKEND_RequestOutputCount, BackendRequest, uint32_t, (uint32_t)PyTuple_GET_SIZE(self->output_names))
GETTER(TRITONBACKEND_RequestTrace, BackendRequest, TRITONSERVER_InferenceTrace*, NULL)

Error* TRITONBACKEND_RequestCorrelationId(BackendRequest* request, uint64_t* id) {
  REQUIRE(request);
  GIVE(id, request->correlation_id);
  return request->correlation_text ? invalid("the request's correlation id is a string, not a number") : NULL;
}

Error* TRITONBACKEND_RequestCorrelationIdString(BackendRequest* request, const char** id) {
  REQUIRE(request);
  GIVE(id, request->correlation_text ? request->correlation_text : "");
  return request->correlation_text ? NULL : invalid("the request's correlation id is a number, not a string");
}

Error* TRITONBACKEND_RequestIsCancelled(BackendRequest* request, bool* is_cancelled) {
  REQUIRE(request);
  REQUIRE(is_cancelled);
  PyGILState_STATE gil = enter_python();
  PyObject* result = PyObject_CallMethod(request->batch, "is_cancelled", "I", request->position);
  *is_cancelled = result == Py_True;
  return leave_python(gil, result);
}

Error* TRITONBACKEND_RequestParameter(BackendRequest* request, const uint32_t index, const char** key,
                                      TRITONSERVER_ParameterType* type, const void** value) {
  REQUIRE(request);
  if (index >= request->parameter_count) return out_of_bounds(index, request->parameter_count, "parameters");
  GIVE(key, request->parameters[index]->name);
  GIVE(type, request->parameters[index]->type);
  GIVE(value, value_of(request->parameters[index]));
  return NULL;
}

Error* TRITONBACKEND_RequestInputByIndex(BackendRequest* request, const uint32_t index, BackendInput** input) {
  REQUIRE(request);
  REQUIRE(input);
  *input = index < request->input_count ? &request->inputs[index] : NULL;
  return *input ? NULL : out_of_bounds(index, request->input_count, "inputs");
}

Error* TRITONBACKEND_RequestInputName(BackendRequest* request, const uint32_t index, const char** name) {
  BackendInput* input;
  Error* error = TRITONBACKEND_RequestInputByIndex(request, index, &input);
  GIVE(name, error ? NULL : input->name);
  return error;
}

Error* TRITONBACKEND_RequestInput(BackendRequest* request, const char* name, BackendInput** input) {
  REQUIRE(request);
  REQUIRE(name);
  REQUIRE(input);
  for (*input = request->inputs; *input != request->inputs + request->input_count; ++*input) {
    if (!strcmp((*input)->name, name)) return NULL;
  }
  *input = NULL;
  return invalid("unknown request input name '%s'", name);
}

Error* TRITONBACKEND_RequestOutputName(BackendRequest* request, const uint32_t index, const char** name) {
  REQUIRE(request);
  size_t count = (size_t)PyTuple_GET_SIZE(request->output_names);
  GIVE(name, index < count ? PyBytes_AS_STRING(PyTuple_GET_ITEM(request->output_names, index)) : NULL);
  return index < count ? NULL : out_of_bounds(index, count, "requested outputs");
}

Error* TRITONBACKEND_RequestOutputBufferProperties(BackendRequest* request, const char* name, size_t* size,
                                                   TRITONSERVER_MemoryType* memory_type, int64_t* memory_type_id) {
  (void)name, (void)size;
  REQUIRE(request);
  give_cpu(memory_type, memory_type_id);
  return NULL;
}

/* ---- Reading an input ---- */

Error* TRITONBACKEND_InputProperties(BackendInput* input, const char** name, TRITONSERVER_DataType* datatype,
                                     const int64_t** shape, uint32_t* rank, uint64_t* size, uint32_t* buffer_count) {
  REQUIRE(input);
  GIVE(name, input->name);
  GIVE(datatype, input->datatype);
  GIVE(shape, input->shape);
  GIVE(rank, input->rank);
  GIVE(size, input->attributes.size);
  GIVE(buffer_count, 1);
  return NULL;
}

Error* TRITONBACKEND_InputBuffer(BackendInput* input, const uint32_t index, const void** buffer, uint64_t* size,
                                 TRITONSERVER_MemoryType* memory_type, int64_t* memory_type_id) {
  REQUIRE(input);
  GIVE(buffer, index ? NULL : input->aligned ? input->aligned : input->view.buf);
  GIVE(size, index ? 0 : input->attributes.size);
  give_cpu(memory_type, memory_type_id);
  return index ? out_of_bounds(index, 1, "buffers") : NULL;
}

Error* TRITONBACKEND_InputBufferAttributes(BackendInput* input, const uint32_t index, const void** buffer,
                                           Attributes** attributes) {
  Error* error = TRITONBACKEND_InputBuffer(input, index, buffer, NULL, NULL, NULL);
  GIVE(attributes, error ? NULL : &input->attributes);
  return error;
}

Error* TRITONBACKEND_InputPropertiesForHostPolicy(BackendInput* input, const char* policy, const char** name,
                                                  TRITONSERVER_DataType* datatype, const int64_t** shape,
                                                  uint32_t* rank, uint64_t* size, uint32_t* buffer_count) {
  (void)policy;
  return TRITONBACKEND_InputProperties(input, name, datatype, shape, rank, size, buffer_count);
}

Error* TRITONBACKEND_InputBufferForHostPolicy(BackendInput* input, const char* policy, const uint32_t index,
                                              const void** buffer, uint64_t* size, TRITONSERVER_MemoryType* memory_type,
                                              int64_t* memory_type_id) {
  (void)policy;
  return TRITONBACKEND_InputBuffer(input, index, buffer, size, memory_type, memory_type_id);
}

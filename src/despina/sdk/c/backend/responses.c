/* Responses, their factories and outputs, and a sequence's states, which leave with the next response. */

#include "backend.h"

typedef TRITONBACKEND_Request BackendRequest;
typedef TRITONBACKEND_Response BackendResponse;

struct TRITONBACKEND_ResponseFactory {
  BackendRequest* request;
};

/* ---- Outputs and states ---- */

/* Appends a tensor without data to a list. */
static Error* add_tensor(Tensor** list, Tensor** added, const char* name, TRITONSERVER_DataType datatype,
                         const int64_t* shape, uint32_t rank) {
  REQUIRE(added);
  REQUIRE(name);
  if (rank) REQUIRE(shape);
  *added = NULL;
  if (rank > MOST_DIMENSIONS) return invalid("output '%s' cannot have %u dimensions", name, rank);
  if (datatype == TRITONSERVER_TYPE_INVALID || (unsigned)datatype > TRITONSERVER_TYPE_BF16) {
    return invalid("output '%s': %d is not a TRITONSERVER_DataType", name, (int)datatype);
  }
  Tensor* tensor = zeroed(1, sizeof *tensor + rank * sizeof *shape + strlen(name) + 1);
  if (rank) memcpy(tensor->shape, shape, rank * sizeof *shape);
  tensor->name = strcpy((char*)(tensor->shape + rank), name);
  tensor->datatype = datatype;
  tensor->rank = rank;
  while (*list) list = &(*list)->next;
  *list = *added = tensor;
  return NULL;
}

static void free_data(Tensor* tensor) {
  if (tensor->bytes) {
    PyGILState_STATE gil = enter_python();
    Py_CLEAR(tensor->bytes);
    PyGILState_Release(gil);
  } else {
    free(tensor->data);
  }
  tensor->data = NULL;
  tensor->attributes.size = 0;
}

void free_tensors(Tensor* tensor) {
  for (Tensor* next; tensor; tensor = next) {
    next = tensor->next;
    free_data(tensor);
    free(tensor);
  }
}

/* The memory is zeroed, so that what a backend leaves unwritten shows nothing of an earlier request. */
Error* TRITONBACKEND_OutputBuffer(Tensor* output, void** buffer, const uint64_t size,
                                  TRITONSERVER_MemoryType* memory_type, int64_t* memory_type_id) {
  REQUIRE(output);
  REQUIRE(buffer);
  *buffer = NULL;
  if (output->data) return failure(TRITONSERVER_ERROR_ALREADY_EXISTS, "output '%s' has its buffer", output->name);
  if (size < LARGE_BYTES) {
    output->data = zeroed(size, 1);
  } else { /* made as Python's bytes, which saves a copy and is worth taking the GIL for */
    PyGILState_STATE gil = enter_python();
    output->bytes = PyObject_CallFunction((PyObject*)&PyBytes_Type, "K", (unsigned long long)size);
    PyErr_Clear();
    PyGILState_Release(gil);
    if (!output->bytes) {
      return failure(TRITONSERVER_ERROR_UNAVAILABLE, "cannot allocate %zu bytes for '%s'", (size_t)size, output->name);
    }
    output->data = PyBytes_AS_STRING(output->bytes);
  }
  output->attributes.size = size;
  *buffer = output->data;
  give_cpu(memory_type, memory_type_id);
  return NULL;
}

GETTER(TRITONBACKEND_OutputBufferAttributes, Tensor, Attributes*, &self->attributes)
GETTER(TRITONBACKEND_StateBufferAttributes, TRITONBACKEND_State, Attributes*, &((Tensor*)self)->attributes)

Error* TRITONBACKEND_StateNew(TRITONBACKEND_State** state, BackendRequest* request, const char* name,
                              const TRITONSERVER_DataType datatype, const int64_t* shape, const uint32_t rank) {
  REQUIRE(request);
  REQUIRE(name);
  PyObject* names = request->instance->state_names;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); i++) {
    if (strcmp(name, PyBytes_AS_STRING(PyTuple_GET_ITEM(names, i)))) continue;
    Error* error = add_tensor(&request->states, (Tensor**)state, name, datatype, shape, rank);
    if (!error) ((Tensor*)*state)->state_of = request;
    return error;
  }
  return invalid("state '%s' is not a valid state name; declare it as an output_name in sequence_batching.state", name);
}

Error* TRITONBACKEND_StateBuffer(TRITONBACKEND_State* state, void** buffer, const uint64_t size,
                                 TRITONSERVER_MemoryType* memory_type, int64_t* memory_type_id) {
  REQUIRE(state);
  REQUIRE(buffer);
  Tensor* tensor = (Tensor*)state;
  if (!tensor->data || tensor->attributes.size != size) {
    free_data(tensor);
    return TRITONBACKEND_OutputBuffer(tensor, buffer, size, memory_type, memory_type_id);
  }
  *buffer = tensor->data;
  give_cpu(memory_type, memory_type_id);
  return NULL;
}

Error* TRITONBACKEND_StateUpdate(TRITONBACKEND_State* state) {
  REQUIRE(state);
  Tensor* tensor = (Tensor*)state;
  BackendRequest* request = tensor->state_of;
  tensor->is_updated = true;
  if (!request->has_ended || (!request->instance->is_decoupled && request->answer != BATCH_IS_OVER)) return NULL;
  return invalid("state '%s' is updated after the request's final response has left; update it first", tensor->name);
}

/* ---- Making a response ---- */

Error* TRITONBACKEND_ResponseFactoryNew(TRITONBACKEND_ResponseFactory** factory, BackendRequest* request) {
  REQUIRE(factory);
  REQUIRE(request);
  *factory = zeroed(1, sizeof **factory);
  (*factory)->request = hold_request(request);
  return NULL;
}

Error* TRITONBACKEND_ResponseFactoryDelete(TRITONBACKEND_ResponseFactory* factory) {
  if (factory) drop_request(factory->request);
  free(factory);
  return NULL;
}

Error* TRITONBACKEND_ResponseFactoryIsCancelled(TRITONBACKEND_ResponseFactory* factory, bool* is_cancelled) {
  REQUIRE(factory);
  return TRITONBACKEND_RequestIsCancelled(factory->request, is_cancelled);
}

Error* TRITONBACKEND_ResponseNew(BackendResponse** response, BackendRequest* request) {
  REQUIRE(response);
  REQUIRE(request);
  *response = zeroed(1, sizeof **response);
  (*response)->request = hold_request(request);
  return NULL;
}

Error* TRITONBACKEND_ResponseNewFromFactory(BackendResponse** response, TRITONBACKEND_ResponseFactory* factory) {
  REQUIRE(factory);
  return TRITONBACKEND_ResponseNew(response, factory->request);
}

void free_response(BackendResponse* response) {
  if (!response) return;
  while (response->parameter_count) TRITONSERVER_ParameterDelete(response->parameters[--response->parameter_count]);
  free(response->parameters);
  free_tensors(response->outputs);
  TRITONSERVER_ErrorDelete(response->error);
  free(response);
}

Error* TRITONBACKEND_ResponseDelete(BackendResponse* response) {
  if (response) drop_request(response->request);
  free_response(response);
  return NULL;
}

Error* TRITONBACKEND_ResponseOutput(BackendResponse* response, Tensor** output, const char* name,
                                    const TRITONSERVER_DataType datatype, const int64_t* shape, const uint32_t rank) {
  REQUIRE(response);
  return add_tensor(&response->outputs, output, name, datatype, shape, rank);
}

static Error* add_parameter(BackendResponse* response, const char* name, TRITONSERVER_ParameterType type,
                            const void* value) {
  REQUIRE(response);
  REQUIRE(name);
  REQUIRE(value);
  *(Parameter**)APPEND(response->parameters, response->parameter_count) = TRITONSERVER_ParameterNew(name, type, value);
  return NULL;
}

Error* TRITONBACKEND_ResponseSetStringParameter(BackendResponse* response, const char* name, const char* value) {
  return add_parameter(response, name, TRITONSERVER_PARAMETER_STRING, value);
}

Error* TRITONBACKEND_ResponseSetIntParameter(BackendResponse* response, const char* name, const int64_t value) {
  return add_parameter(response, name, TRITONSERVER_PARAMETER_INT, &value);
}

Error* TRITONBACKEND_ResponseSetBoolParameter(BackendResponse* response, const char* name, const bool value) {
  return add_parameter(response, name, TRITONSERVER_PARAMETER_BOOL, &value);
}

Error* TRITONBACKEND_ResponseSetDoubleParameter(BackendResponse* response, const char* name, const double value) {
  return add_parameter(response, name, TRITONSERVER_PARAMETER_DOUBLE, &value);
}

Error* TRITONBACKEND_InferenceResponseOutput(BackendResponse* response, const uint32_t index, const char** name,
                                             TRITONSERVER_DataType* datatype, const int64_t** shape, uint64_t* rank) {
  REQUIRE(response);
  size_t count = 0;
  for (const Tensor* output = response->outputs; output; output = output->next) {
    if (count++ != index) continue;
    GIVE(name, output->name);
    GIVE(datatype, output->datatype);
    GIVE(shape, output->shape);
    GIVE(rank, output->rank);
    return NULL;
  }
  return out_of_bounds(index, count, "outputs");
}

Error* TRITONBACKEND_InferenceResponseOutputByName(BackendResponse* response, const char* name,
                                                   TRITONSERVER_DataType* datatype, const int64_t** shape,
                                                   uint64_t* rank) {
  REQUIRE(response);
  REQUIRE(name);
  uint32_t index = 0;
  for (const Tensor* output = response->outputs; output; output = output->next, index++) {
    if (strcmp(output->name, name)) continue;
    return TRITONBACKEND_InferenceResponseOutput(response, index, NULL, datatype, shape, rank);
  }
  return failure(TRITONSERVER_ERROR_NOT_FOUND, "the response has no output '%s'", name);
}

/* ---- Sending a response ---- */

/* Puts a tensor into a dict by its name, so that a state replaces the output that it shares a name with. */
static bool describe_tensor(PyObject* tensors, const Tensor* tensor) {
  PyObject* data = tensor->bytes ? Py_NewRef(tensor->bytes)
                                 : PyBytes_FromStringAndSize(tensor->data, (Py_ssize_t)tensor->attributes.size);
  PyObject* described = Py_BuildValue("((yiy#)N)", tensor->name, (int)tensor->datatype, (const char*)tensor->shape,
                                      (Py_ssize_t)(tensor->rank * sizeof *tensor->shape), data);
  bool is_added = described && !PyDict_SetItem(tensors, PyTuple_GET_ITEM(PyTuple_GET_ITEM(described, 0), 0), described);
  Py_XDECREF(described);
  return is_added;
}

PyObject* describe_response(const BackendResponse* response, const Tensor* states) {
  if (response->error) return Py_BuildValue("(ON)", Py_None, describe_error(response->error));
  PyObject* tensors = PyDict_New();
  for (const Tensor* each = response->outputs; tensors && each; each = each->next) {
    if (!describe_tensor(tensors, each)) Py_CLEAR(tensors);
  }
  for (const Tensor* each = states; tensors && each; each = each->next) {
    if (each->is_updated && !describe_tensor(tensors, each)) Py_CLEAR(tensors);
  }
  if (!tensors || !response->parameter_count) return Py_BuildValue("(NO)", tensors, Py_None);
  return Py_BuildValue("(NN)", tensors,
                       parameters_as_dict((const Parameter* const*)response->parameters, response->parameter_count));
}

static bool has_update(const Tensor* state) {
  while (state && !state->is_updated) state = state->next;
  return state;
}

/* Passes a response, or only the final flag, to the request's sender. */
static Error* send_now(BackendRequest* request, BackendResponse* response, bool is_final) {
  /* A rescheduled request's run ends without the flag, so its state goes with any response. */
  const Tensor* states = has_update(request->states) ? request->states : NULL;
  PyGILState_STATE gil = enter_python();
  PyObject* described =
      response || states ? describe_response(response ? response : &(BackendResponse){0}, states) : Py_NewRef(Py_None);
  PyObject* result = PyObject_CallMethod(request->batch, "send", "INi", request->position, described, is_final);
  if (!result) request->has_ended = false; /* so that it fails once the backend lets go of it */
  free_response(response);
  return leave_python(gil, result);
}

/* Takes over `response`, which is NULL if there are only flags. */
static Error* send_response(BackendRequest* request, BackendResponse* response, uint32_t flags) {
  bool is_final = flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL, is_decoupled = request->instance->is_decoupled;
  if (request->has_ended || (response && request->unflagged)) {
    free_response(response);
    if (request->has_ended) return invalid("the request has had its final response");
    return invalid("a model that is not decoupled sends one response; set model_transaction_policy { decoupled: true }");
  }
  if (!is_final) {
    if (response && !is_decoupled) request->unflagged = response;
    return response && is_decoupled ? send_now(request, response, false) : NULL;
  }
  request->has_ended = true;
  if (is_decoupled) return send_now(request, response, true);
  if (!response) response = request->unflagged;
  request->unflagged = NULL;
  if (!response) {
    response = zeroed(1, sizeof *response);
    response->error = failure(TRITONSERVER_ERROR_INTERNAL, "the backend ended the request without a response");
  }
  if (atomic_compare_exchange_strong(&request->answer, &(BackendResponse*){NULL}, response)) return NULL;
  return send_now(request, response, true);
}

Error* TRITONBACKEND_ResponseSend(BackendResponse* response, const uint32_t flags, Error* error) {
  REQUIRE(response);
  BackendRequest* request = response->request;
  if (error) response->error = TRITONSERVER_ErrorNew(TRITONSERVER_ErrorCode(error), TRITONSERVER_ErrorMessage(error));
  Error* result = send_response(request, response, flags);
  drop_request(request);
  return result;
}

Error* TRITONBACKEND_ResponseFactorySendFlags(TRITONBACKEND_ResponseFactory* factory, const uint32_t flags) {
  REQUIRE(factory);
  return send_response(factory->request, NULL, flags);
}

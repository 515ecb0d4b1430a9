/* Responses, and the allocators that give their memory. */

#include "internal.h"

typedef struct {
  char* name;
  TRITONSERVER_DataType datatype;
  int64_t* shape;
  size_t rank;
  size_t size;
  Py_buffer source; /* until it has been copied */
  bool is_allocated;
  void* base;
  void* userp;
  TRITONSERVER_MemoryType memory_type;
  int64_t memory_type_id;
} Output;

struct TRITONSERVER_InferenceResponse {
  Recipient* origin; /* a copy of its own */
  Error* error;
  Output* outputs;
  size_t output_count;
  Parameter** parameters;
  size_t parameter_count;
  char** labels; /* that have been handed out */
  size_t label_count;
};

Error* TRITONSERVER_ResponseAllocatorNew(Allocator** allocator, TRITONSERVER_ResponseAllocatorAllocFn_t alloc_fn,
                                         TRITONSERVER_ResponseAllocatorReleaseFn_t release_fn,
                                         TRITONSERVER_ResponseAllocatorStartFn_t start_fn) {
  REQUIRE(allocator);
  REQUIRE(alloc_fn);
  *allocator = zeroed(1, sizeof **allocator);
  **allocator = (Allocator){alloc_fn, release_fn, start_fn};
  return NULL;
}

Error* TRITONSERVER_ResponseAllocatorSetQueryFunction(Allocator* allocator,
                                                      TRITONSERVER_ResponseAllocatorQueryFn_t query) {
  (void)query;
  REQUIRE(allocator);
  return NULL;
}

Error* TRITONSERVER_ResponseAllocatorDelete(Allocator* allocator) {
  free(allocator);
  return NULL;
}

/* Releases the outputs, and returns the allocator's first error. It calls the program, so do not hold the GIL. */
static Error* free_outputs(Response* response) {
  const Destination* to = &response->origin->destination;
  Error* first = NULL;
  for (Output* each = response->outputs; each != response->outputs + response->output_count; each++) {
    if (each->is_allocated && each->base && to->functions.release) {
      Error* error = to->functions.release(to->allocator, each->base, each->userp, each->size, each->memory_type,
                                           each->memory_type_id);
      TRITONSERVER_ErrorDelete(first ? error : NULL);
      first = first ? first : error;
    }
    free(each->name);
    free(each->shape);
  }
  response->output_count = 0;
  return first;
}

Error* TRITONSERVER_InferenceResponseDelete(Response* response) {
  if (!response) return NULL;
  Error* error = free_outputs(response);
  while (response->parameter_count) TRITONSERVER_ParameterDelete(response->parameters[--response->parameter_count]);
  while (response->label_count) free(response->labels[--response->label_count]);
  TRITONSERVER_ErrorDelete(response->error);
  free_recipient(response->origin);
  free(response->outputs);
  free(response->parameters);
  free(response->labels);
  free(response);
  return error;
}

/* ---- Making a response. core/c_api.py describes it. ---- */

/* Reads the version, parameters and outputs from Python's description. Returns false if an exception is set. */
static bool read_response(Response* response, PyObject* description, PyObject* buffers) {
  long long version;
  PyObject *outputs, *parameters, *value;
  const char *name, *shape;
  if (!PyArg_ParseTuple(description, "LOO", &version, &outputs, &parameters)) return false;
  response->origin->version = version;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(parameters); i++) {
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(parameters, i), "yO", &name, &value)) return false;
    *(Parameter**)APPEND(response->parameters, response->parameter_count) = read_parameter(name, value);
  }
  response->outputs = zeroed((size_t)PyTuple_GET_SIZE(outputs), sizeof *response->outputs);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(outputs); i++) {
    Output* output = &response->outputs[i];
    int datatype;
    Py_ssize_t shape_bytes;
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(outputs, i), "yiy#", &name, &datatype, &shape, &shape_bytes)) return false;
    PyObject* buffer = PySequence_GetItem(buffers, i);
    bool is_readable = buffer && PyObject_GetBuffer(buffer, &output->source, PyBUF_SIMPLE) == 0;
    Py_XDECREF(buffer);
    if (!is_readable) return false;
    response->output_count++;
    replace_text(&output->name, name);
    output->datatype = (TRITONSERVER_DataType)datatype;
    output->shape = (int64_t*)copy_of(shape, (size_t)shape_bytes);
    output->rank = (size_t)shape_bytes / sizeof *output->shape;
    output->size = (size_t)output->source.len;
  }
  return true;
}

static Error* copy_to_gpu(const Output* output) {
  PyGILState_STATE gil = enter_python();
  PyObject* result = PyObject_CallMethod(bridge, "copy_to_gpu", "ONL", output->source.obj,
                                         PyLong_FromVoidPtr(output->base), (long long)output->memory_type_id);
  return leave_python(gil, result);
}

/* Copies each output into memory from the program's allocator. Call it without the GIL. */
static Error* fill_outputs(Response* response) {
  const Destination* to = &response->origin->destination;
  Error* error = to->functions.start ? to->functions.start(to->allocator, to->allocator_userp) : NULL;
  for (size_t i = 0; !error && i < response->output_count; i++) {
    Output* output = &response->outputs[i];
    error = to->functions.allocate(to->allocator, output->name, output->size, TRITONSERVER_MEMORY_CPU, 0,
                                   to->allocator_userp, &output->base, &output->userp, &output->memory_type,
                                   &output->memory_type_id);
    output->is_allocated = !error;
    if (error || !output->base || !output->size) continue;
    if (output->memory_type == TRITONSERVER_MEMORY_GPU) {
      error = copy_to_gpu(output);
    } else {
      memcpy(output->base, output->source.buf, output->size);
    }
  }
  return error;
}

static Response* new_response(const Recipient* recipient) {
  Response* response = zeroed(1, sizeof *response);
  response->origin = copy_recipient(recipient);
  return response;
}

PyObject* hand_over_response(PyObject* self, PyObject* arguments) {
  (void)self;
  PyObject *pointer, *released, *description, *content;
  int is_final, code;
  const char* message;
  if (!PyArg_ParseTuple(arguments, "OpOOO", &pointer, &is_final, &released, &description, &content)) return NULL;
  Recipient* recipient = PyLong_AsVoidPtr(pointer);
  Response* response = content == Py_None ? NULL : new_response(recipient);
  if (description != Py_None) {
    if (!read_response(response, description, content)) response->error = take_exception();
  } else if (response) {
    bool is_read = PyArg_ParseTuple(content, "iy", &code, &message);
    response->error = is_read ? TRITONSERVER_ErrorNew((TRITONSERVER_Error_Code)code, message) : take_exception();
  }
  /* The response may be deleted in the callback, and these are to be released with the GIL. */
  size_t count = response ? response->output_count : 0;
  Py_buffer* sources = zeroed(count, sizeof *sources);
  for (size_t i = 0; i < count; i++) sources[i] = response->outputs[i].source;

  Request* request = PyLong_AsVoidPtr(released);
  if (request) Py_CLEAR(request->call);

  PyThreadState* state = PyEval_SaveThread();
  if (request) release_request(request);
  if (response && !response->error) response->error = fill_outputs(response);
  if (response && response->error) TRITONSERVER_ErrorDelete(free_outputs(response));
  const Destination* to = &recipient->destination;
  to->complete(response, is_final ? TRITONSERVER_RESPONSE_COMPLETE_FINAL : 0, to->userp);
  PyEval_RestoreThread(state);

  while (count) PyBuffer_Release(&sources[--count]);
  free(sources);
  if (is_final) free_recipient(recipient);
  Py_RETURN_NONE;
}

/* ---- Reading a response. A result that is not wanted may be NULL. ---- */

Error* TRITONSERVER_InferenceResponseError(Response* response) {
  REQUIRE(response);
  Error* error = response->error;
  return error ? TRITONSERVER_ErrorNew(TRITONSERVER_ErrorCode(error), TRITONSERVER_ErrorMessage(error)) : NULL;
}

Error* TRITONSERVER_InferenceResponseModel(Response* response, const char** name, int64_t* version) {
  REQUIRE(response);
  GIVE(name, response->origin->model);
  GIVE(version, response->origin->version);
  return NULL;
}

Error* TRITONSERVER_InferenceResponseId(Response* response, const char** id) {
  REQUIRE(response);
  GIVE(id, response->origin->id);
  return NULL;
}

Error* TRITONSERVER_InferenceResponseParameterCount(Response* response, uint32_t* count) {
  REQUIRE(response);
  GIVE(count, (uint32_t)response->parameter_count);
  return NULL;
}

Error* TRITONSERVER_InferenceResponseOutputCount(Response* response, uint32_t* count) {
  REQUIRE(response);
  GIVE(count, (uint32_t)response->output_count);
  return NULL;
}

Error* TRITONSERVER_InferenceResponseParameter(Response* response, const uint32_t index, const char** name,
                                               TRITONSERVER_ParameterType* type, const void** value) {
  REQUIRE(response);
  if (index >= response->parameter_count) return out_of_bounds(index, response->parameter_count, "parameters");
  const Parameter* parameter = response->parameters[index];
  GIVE(name, parameter->name);
  GIVE(type, parameter->type);
  GIVE(value, value_of(parameter));
  return NULL;
}

Error* TRITONSERVER_InferenceResponseOutput(Response* response, const uint32_t index, const char** name,
                                            TRITONSERVER_DataType* datatype, const int64_t** shape, uint64_t* dim_count,
                                            const void** base, size_t* byte_size, TRITONSERVER_MemoryType* memory_type,
                                            int64_t* memory_type_id, void** userp) {
  REQUIRE(response);
  if (index >= response->output_count) return out_of_bounds(index, response->output_count, "outputs");
  const Output* output = &response->outputs[index];
  GIVE(name, output->name);
  GIVE(datatype, output->datatype);
  GIVE(shape, output->shape);
  GIVE(dim_count, output->rank);
  GIVE(base, output->base);
  GIVE(byte_size, output->size);
  GIVE(memory_type, output->memory_type);
  GIVE(memory_type_id, output->memory_type_id);
  GIVE(userp, output->userp);
  return NULL;
}

Error* TRITONSERVER_InferenceResponseOutputClassificationLabel(Response* response, const uint32_t index,
                                                               const size_t class_index, const char** label) {
  REQUIRE(response);
  REQUIRE(label);
  if (index >= response->output_count) return out_of_bounds(index, response->output_count, "outputs");
  const Recipient* origin = response->origin;
  Answer answer;
  Error* error = ask(origin->server, &answer, "label", "(sLsK)", origin->model, (long long)origin->version,
                     response->outputs[index].name, (unsigned long long)class_index);
  if (error) return error;
  *(char**)APPEND(response->labels, response->label_count) = answer.text.text;
  *label = answer.text.size ? answer.text.text : NULL;
  return NULL;
}

/* Builds a request: its inputs, outputs, parameters and callbacks. */

#include <inttypes.h>

#include "internal.h"

#define REQUIRE_IDLE(request)  \
  REQUIRE(request);            \
  if ((request)->is_in_flight) \
  return invalid("%s: the request is the server's until its release callback has been called", __func__)

Error* TRITONSERVER_InferenceRequestNew(Request** request, Server* server, const char* model_name,
                                        const int64_t version) {
  REQUIRE(request);
  REQUIRE(server);
  REQUIRE(model_name);
  *request = NULL;
  Error* error = check_model(server, model_name, version);
  if (error) return error;
  *request = zeroed(1, sizeof **request);
  (*request)->server = hold_server(server);
  (*request)->version = version;
  replace_text(&(*request)->model, model_name);
  replace_text(&(*request)->id, "");
  return NULL;
}

Error* TRITONSERVER_InferenceRequestDelete(Request* request) {
  if (!request) return NULL;
  REQUIRE_IDLE(request);
  TRITONSERVER_InferenceRequestRemoveAllInputs(request);
  TRITONSERVER_InferenceRequestRemoveAllRequestedOutputs(request);
  for (size_t i = 0; i < request->parameter_count; i++) TRITONSERVER_ParameterDelete(request->parameters[i]);
  drop_server(request->server);
  free(request->parameters);
  free(request->correlation_text);
  free(request->id);
  free(request->model);
  free(request);
  return NULL;
}

#define GETTER(Name, type, field)                                             \
  Error* TRITONSERVER_InferenceRequest##Name(Request* request, type* value) { \
    REQUIRE(request);                                                         \
    REQUIRE(value);                                                           \
    *value = request->field;                                                  \
    return NULL;                                                              \
  }
#define SETTER(Name, type, field)                                               \
  Error* TRITONSERVER_InferenceRequestSet##Name(Request* request, type value) { \
    REQUIRE_IDLE(request);                                                      \
    request->field = value;                                                     \
    return NULL;                                                                \
  }

GETTER(Id, const char*, id)
GETTER(IsCancelled, bool, is_cancelled)
GETTER(Flags, uint32_t, flags)
SETTER(Flags, uint32_t, flags)
GETTER(PriorityUInt64, uint64_t, priority)
SETTER(PriorityUInt64, uint64_t, priority)
SETTER(Priority, uint32_t, priority)
GETTER(TimeoutMicroseconds, uint64_t, timeout_us)
SETTER(TimeoutMicroseconds, uint64_t, timeout_us)

Error* TRITONSERVER_InferenceRequestPriority(Request* request, uint32_t* priority) {
  REQUIRE(request);
  REQUIRE(priority);
  if (request->priority > UINT32_MAX) return invalid("the priority needs TRITONSERVER_InferenceRequestPriorityUInt64");
  *priority = (uint32_t)request->priority;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestSetId(Request* request, const char* id) {
  REQUIRE_IDLE(request);
  REQUIRE(id);
  replace_text(&request->id, id);
  return NULL;
}

Error* TRITONSERVER_InferenceRequestCorrelationId(Request* request, uint64_t* id) {
  REQUIRE(request);
  REQUIRE(id);
  if (request->correlation_text) return invalid("the request's correlation id is a string, not a number");
  *id = request->correlation_id;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestCorrelationIdString(Request* request, const char** id) {
  REQUIRE(request);
  REQUIRE(id);
  *id = request->correlation_text;
  return *id ? NULL : invalid("the request's correlation id is a number, not a string");
}

Error* TRITONSERVER_InferenceRequestSetCorrelationId(Request* request, uint64_t id) {
  REQUIRE_IDLE(request);
  replace_text(&request->correlation_text, NULL);
  request->correlation_id = id;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestSetCorrelationIdString(Request* request, const char* id) {
  REQUIRE_IDLE(request);
  REQUIRE(id);
  replace_text(&request->correlation_text, id);
  return NULL;
}

static Error* set_parameter(Request* request, const char* key, TRITONSERVER_ParameterType type, const void* value) {
  REQUIRE_IDLE(request);
  REQUIRE(key);
  REQUIRE(value);
  size_t at = 0;
  while (at < request->parameter_count && strcmp(request->parameters[at]->name, key)) at++;
  if (at == request->parameter_count) APPEND(request->parameters, request->parameter_count);
  TRITONSERVER_ParameterDelete(request->parameters[at]);
  request->parameters[at] = TRITONSERVER_ParameterNew(key, type, value);
  return NULL;
}

Error* TRITONSERVER_InferenceRequestSetStringParameter(Request* request, const char* key, const char* value) {
  return set_parameter(request, key, TRITONSERVER_PARAMETER_STRING, value);
}

Error* TRITONSERVER_InferenceRequestSetIntParameter(Request* request, const char* key, const int64_t value) {
  return set_parameter(request, key, TRITONSERVER_PARAMETER_INT, &value);
}

Error* TRITONSERVER_InferenceRequestSetBoolParameter(Request* request, const char* key, const bool value) {
  return set_parameter(request, key, TRITONSERVER_PARAMETER_BOOL, &value);
}

Error* TRITONSERVER_InferenceRequestSetDoubleParameter(Request* request, const char* key, const double value) {
  return set_parameter(request, key, TRITONSERVER_PARAMETER_DOUBLE, &value);
}

static Input* input_named(Request* request, const char* name) {
  for (size_t i = 0; i < request->input_count; i++) {
    if (!strcmp(request->inputs[i].name, name)) return &request->inputs[i];
  }
  return NULL;
}

static Error* find_input(Request* request, const char* name, Input** input) {
  REQUIRE_IDLE(request);
  REQUIRE(name);
  *input = input_named(request, name);
  return *input ? NULL : invalid("input '%s' does not exist in request; add it first", name);
}

static void free_input(Input* input) {
  free(input->name);
  free(input->shape);
  free(input->chunks);
}

Error* TRITONSERVER_InferenceRequestAddInput(Request* request, const char* name, const TRITONSERVER_DataType datatype,
                                             const int64_t* shape, uint64_t rank) {
  REQUIRE_IDLE(request);
  REQUIRE(name);
  if (rank) REQUIRE(shape);
  if (input_named(request, name)) return invalid("input '%s' already exists in request", name);
  if (rank > MOST_DIMENSIONS) return invalid("input '%s' cannot have %" PRIu64 " dimensions", name, rank);
  if (datatype == TRITONSERVER_TYPE_INVALID || (unsigned)datatype > TRITONSERVER_TYPE_BF16) {
    return invalid("input '%s': %d is not a TRITONSERVER_DataType", name, (int)datatype);
  }
  Input* input = APPEND(request->inputs, request->input_count);
  replace_text(&input->name, name);
  input->datatype = datatype;
  input->shape = (int64_t*)copy_of(shape, rank * sizeof *shape);
  input->rank = rank;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestAppendInputData(Request* request, const char* name, const void* base,
                                                    size_t byte_size, TRITONSERVER_MemoryType memory_type,
                                                    int64_t memory_type_id) {
  Input* input;
  Error* error = find_input(request, name, &input);
  if (error || !byte_size) return error;
  REQUIRE(base);
  bool is_on_gpu = memory_type == TRITONSERVER_MEMORY_GPU;
  if (byte_size > PY_SSIZE_T_MAX || (unsigned)memory_type > TRITONSERVER_MEMORY_GPU ||
      (is_on_gpu && memory_type_id < 0)) {
    return invalid("input '%s': there cannot be %zu bytes in memory of type %d and id %" PRId64, name, byte_size,
                   (int)memory_type, memory_type_id);
  }
  *(Chunk*)APPEND(input->chunks, input->chunk_count) = (Chunk){base, byte_size, is_on_gpu ? memory_type_id : -1};
  return NULL;
}

Error* TRITONSERVER_InferenceRequestRemoveAllInputData(Request* request, const char* name) {
  Input* input;
  Error* error = find_input(request, name, &input);
  if (!error) input->chunk_count = 0;
  return error;
}

Error* TRITONSERVER_InferenceRequestRemoveInput(Request* request, const char* name) {
  Input* input;
  Error* error = find_input(request, name, &input);
  if (error) return error;
  free_input(input);
  *input = request->inputs[--request->input_count];
  return NULL;
}

Error* TRITONSERVER_InferenceRequestRemoveAllInputs(Request* request) {
  REQUIRE_IDLE(request);
  while (request->input_count) free_input(&request->inputs[--request->input_count]);
  free(request->inputs);
  request->inputs = NULL;
  return NULL;
}

static size_t position_of_output(Request* request, const char* name) {
  size_t at = 0;
  while (at < request->output_count && strcmp(request->outputs[at], name)) at++;
  return at;
}

Error* TRITONSERVER_InferenceRequestAddRequestedOutput(Request* request, const char* name) {
  REQUIRE_IDLE(request);
  REQUIRE(name);
  if (position_of_output(request, name) == request->output_count) {
    replace_text(APPEND(request->outputs, request->output_count), name);
  }
  return NULL;
}

Error* TRITONSERVER_InferenceRequestRemoveRequestedOutput(Request* request, const char* name) {
  REQUIRE_IDLE(request);
  REQUIRE(name);
  size_t at = position_of_output(request, name);
  if (at < request->output_count) {
    free(request->outputs[at]);
    request->outputs[at] = request->outputs[--request->output_count];
  }
  return NULL;
}

Error* TRITONSERVER_InferenceRequestRemoveAllRequestedOutputs(Request* request) {
  REQUIRE_IDLE(request);
  while (request->output_count) free(request->outputs[--request->output_count]);
  free(request->outputs);
  request->outputs = NULL;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestSetReleaseCallback(Request* request,
                                                       TRITONSERVER_InferenceRequestReleaseFn_t release, void* userp) {
  REQUIRE_IDLE(request);
  request->release = release;
  request->release_userp = userp;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestSetResponseCallback(Request* request, Allocator* allocator, void* allocator_userp,
                                                        TRITONSERVER_InferenceResponseCompleteFn_t response_fn,
                                                        void* userp) {
  REQUIRE_IDLE(request);
  REQUIRE(allocator);
  REQUIRE(response_fn);
  request->destination = (Destination){allocator, *allocator, allocator_userp, response_fn, userp};
  return NULL;
}

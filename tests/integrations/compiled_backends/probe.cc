// A backend that uses most of the Backend API. Each model's name says what it does; see `run` and `models.py`.

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <future>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "triton/core/tritonbackend.h"

namespace {

using Error = TRITONSERVER_Error;
using Request = TRITONBACKEND_Request;
using Response = TRITONBACKEND_Response;
using Factory = TRITONBACKEND_ResponseFactory;
constexpr uint32_t FINAL = TRITONSERVER_RESPONSE_COMPLETE_FINAL;

#define TRY(call) \
  if (Error* failed = (call)) return failed
#define OK(call) check(call, __LINE__)

void log(const std::string& text, TRITONSERVER_LogLevel level = TRITONSERVER_LOG_INFO) {
  TRITONSERVER_LogMessage(level, __FILE__, __LINE__, ("probe: " + text).c_str());
}

void check(Error* error, int line) {
  if (!error) return;
  log("line " + std::to_string(line) + ": " + TRITONSERVER_ErrorMessage(error), TRITONSERVER_LOG_ERROR);
  std::abort();
}

std::string code_of(Error* error) {
  if (!error) return "ok";
  std::string code = TRITONSERVER_ErrorCodeString(error);
  TRITONSERVER_ErrorDelete(error);
  return code;
}

uint64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
void sleep_ms(int count) { std::this_thread::sleep_for(std::chrono::milliseconds(count)); }

std::string text_of(TRITONSERVER_Message* message) {
  const char* base;
  size_t size;
  OK(TRITONSERVER_MessageSerializeToJson(message, &base, &size));
  return {base, size};
}

struct Model {
  std::string name;
  TRITONBACKEND_Model* handle;
  TRITONSERVER_MetricFamily* families[3] = {};
  TRITONSERVER_Metric* metrics[3] = {};
};

struct Instance {
  Model* model;
  TRITONBACKEND_ModelInstance* handle;
  std::vector<std::thread> threads = {};
  std::map<std::string, int> turns = {};
  bool is_ready = true;
};

struct Tensor {
  std::string name;
  TRITONSERVER_DataType datatype;
  std::vector<int64_t> shape;
  std::string data;
};

Tensor read(TRITONBACKEND_Input* input) {
  const char* name;
  const int64_t* shape;
  uint32_t rank, parts;
  Tensor tensor;
  OK(TRITONBACKEND_InputProperties(input, &name, &tensor.datatype, &shape, &rank, nullptr, &parts));
  tensor.name = name;
  tensor.shape.assign(shape, shape + rank);
  for (uint32_t i = 0; i < parts; i++) {
    const void* base;
    uint64_t size;
    auto memory = TRITONSERVER_MEMORY_CPU;
    int64_t device = 0;
    OK(TRITONBACKEND_InputBuffer(input, i, &base, &size, &memory, &device));
    if (size) tensor.data.append(static_cast<const char*>(base), size);
  }
  return tensor;
}

int32_t number(Request* request, const char* name = "X") {
  TRITONBACKEND_Input* input;
  OK(TRITONBACKEND_RequestInput(request, name, &input));
  int32_t value;
  std::memcpy(&value, read(input).data.data(), sizeof value);
  return value;
}

Tensor y(int32_t value) { return {"Y", TRITONSERVER_TYPE_INT32, {1}, {reinterpret_cast<char*>(&value), sizeof value}}; }

Tensor text(const std::string& value) {
  uint32_t size = value.size();
  return {"TEXT", TRITONSERVER_TYPE_BYTES, {1}, std::string(reinterpret_cast<char*>(&size), 4) + value};
}

void write(Response* response, const Tensor& tensor) {
  TRITONBACKEND_Output* output;
  void* buffer;
  auto memory = TRITONSERVER_MEMORY_CPU;
  int64_t device = 0;
  OK(TRITONBACKEND_ResponseOutput(response, &output, tensor.name.c_str(), tensor.datatype, tensor.shape.data(),
                                  tensor.shape.size()));
  OK(TRITONBACKEND_OutputBuffer(output, &buffer, tensor.data.size(), &memory, &device));
  if (!tensor.data.empty()) std::memcpy(buffer, tensor.data.data(), tensor.data.size());
}

Response* new_response(Request* request) {
  Response* response;
  OK(TRITONBACKEND_ResponseNew(&response, request));
  return response;
}

void send(Request* request, const Tensor& tensor, uint32_t flags = FINAL) {
  Response* response = new_response(request);
  write(response, tensor);
  OK(TRITONBACKEND_ResponseSend(response, flags, nullptr));
}

void fail(Response* response, Error* error) {
  OK(TRITONBACKEND_ResponseSend(response, FINAL, error));
  TRITONSERVER_ErrorDelete(error);
}

// Answers each requested output NAME_OUT with the input NAME, and returns the parameters.
void echo(Request* request) {
  Response* response = new_response(request);
  uint32_t count;
  OK(TRITONBACKEND_RequestOutputCount(request, &count));
  for (uint32_t i = 0; i < count; i++) {
    const char* name;
    TRITONBACKEND_Input* input;
    OK(TRITONBACKEND_RequestOutputName(request, i, &name));
    if (code_of(TRITONBACKEND_RequestInput(request, std::string(name, std::strlen(name) - 4).c_str(), &input)) != "ok") {
      continue;
    }
    Tensor tensor = read(input);
    tensor.name = name;
    write(response, tensor);
  }
  OK(TRITONBACKEND_RequestParameterCount(request, &count));
  for (uint32_t i = 0; i < count; i++) {
    const char* key;
    TRITONSERVER_ParameterType type;
    const void* value;
    OK(TRITONBACKEND_RequestParameter(request, i, &key, &type, &value));
    if (type == TRITONSERVER_PARAMETER_STRING) OK(TRITONBACKEND_ResponseSetStringParameter(response, key, (char*)value));
    if (type == TRITONSERVER_PARAMETER_INT) OK(TRITONBACKEND_ResponseSetIntParameter(response, key, *(int64_t*)value));
    if (type == TRITONSERVER_PARAMETER_BOOL) OK(TRITONBACKEND_ResponseSetBoolParameter(response, key, *(bool*)value));
    if (type == TRITONSERVER_PARAMETER_DOUBLE) OK(TRITONBACKEND_ResponseSetDoubleParameter(response, key, *(double*)value));
  }
  OK(TRITONBACKEND_ResponseSend(response, FINAL, nullptr));
}

// Describes the backend, the model, the instance and the request, and what some mistakes give.
std::string view(Instance& self, Request* request) {
  std::ostringstream out;
  TRITONBACKEND_Backend* backend;
  TRITONBACKEND_ArtifactType artifact;
  TRITONSERVER_Message* message;
  TRITONSERVER_InstanceGroupKind kind;
  TRITONBACKEND_Input* input;
  TRITONBACKEND_State* state;
  const char* name;
  uint64_t wide;
  uint32_t count;
  int32_t device;
  int64_t shape = 1;
  bool truth;
  OK(TRITONBACKEND_ModelBackend(self.model->handle, &backend));
  OK(TRITONBACKEND_BackendConfig(backend, &message));
  out << "{\"settings\":" << text_of(message);
  OK(TRITONBACKEND_ModelInstanceHostPolicy(self.handle, &message));
  out << ",\"host_policy\":" << text_of(message);
  OK(TRITONBACKEND_BackendName(backend, &name));
  out << ",\"backend\":\"" << name;
  OK(TRITONBACKEND_BackendArtifacts(backend, &artifact, &name));
  out << "\",\"artifacts\":\"" << name;
  OK(TRITONBACKEND_ModelRepository(self.model->handle, &artifact, &name));
  out << "\",\"repository\":\"" << name;
  OK(TRITONBACKEND_ModelInstanceName(self.handle, &name));
  OK(TRITONBACKEND_ModelInstanceKind(self.handle, &kind));
  OK(TRITONBACKEND_ModelInstanceDeviceId(self.handle, &device));
  OK(TRITONBACKEND_ModelInstanceIsPassive(self.handle, &truth));
  OK(TRITONBACKEND_ModelInstanceProfileCount(self.handle, &count));
  OK(TRITONBACKEND_ModelVersion(self.model->handle, &wide));
  out << "\",\"instance\":\"" << name << ' ' << TRITONSERVER_InstanceGroupKindString(kind) << ' ' << device << ' ' << truth
      << ' ' << count << ' ' << wide;
  OK(TRITONBACKEND_RequestId(request, &name));
  OK(TRITONBACKEND_RequestFlags(request, &count));
  OK(TRITONBACKEND_InferenceRequestTimeoutMicroseconds(request, &wide));
  OK(TRITONBACKEND_RequestIsCancelled(request, &truth));
  out << "\",\"request\":\"" << name << ' ' << count << ' ' << wide << ' ' << truth << ' ';
  if (code_of(TRITONBACKEND_RequestCorrelationId(request, &wide)) == "ok") out << wide;
  if (code_of(TRITONBACKEND_RequestCorrelationIdString(request, &name)) == "ok") out << "text " << name;
  out << "\",\"mistakes\":\"" << code_of(TRITONBACKEND_RequestInput(request, "none", &input)) << ','
      << code_of(TRITONBACKEND_RequestInputByIndex(request, 9, &input)) << ','
      << code_of(TRITONBACKEND_RequestOutputName(request, 9, &name)) << ','
      << code_of(TRITONBACKEND_ModelInstanceProfileName(self.handle, 0, &name)) << ','
      << code_of(TRITONBACKEND_StateNew(&state, request, "none", TRITONSERVER_TYPE_INT32, &shape, 1)) << "\"}";
  return out.str();
}

// Sends X responses from a thread, after the request is released. With a negative X, it goes on until cancelled.
void stream(Factory* factory, int32_t count) {
  bool is_cancelled = false;
  for (int32_t i = 0; i != count && !is_cancelled; i++) {
    Response* response;
    OK(TRITONBACKEND_ResponseNewFromFactory(&response, factory));
    write(response, y(i));
    OK(TRITONBACKEND_ResponseSend(response, 0, nullptr));
    OK(TRITONBACKEND_ResponseFactoryIsCancelled(factory, &is_cancelled));
  }
  if (is_cancelled) log("cancelled");
  OK(TRITONBACKEND_ResponseFactorySendFlags(factory, FINAL));
  OK(TRITONBACKEND_ResponseFactoryDelete(factory));
}

// Keeps a running sum in the state SUM. For a negative X, it makes the state and does not update it.
void accumulate(Request* request) {
  Tensor sum = y(number(request) + number(request, "SUM_IN"));
  TRITONBACKEND_State* state;
  void* buffer;
  auto memory = TRITONSERVER_MEMORY_CPU;
  int64_t device = 0;
  OK(TRITONBACKEND_StateNew(&state, request, "SUM_OUT", sum.datatype, sum.shape.data(), 1));
  OK(TRITONBACKEND_StateBuffer(state, &buffer, 4, &memory, &device));
  std::memcpy(buffer, sum.data.data(), 4);
  if (number(request) >= 0) OK(TRITONBACKEND_StateUpdate(state));
  send(request, sum);
}

// Calls the model `late` with the request's X, and answers with its Y.
Error* call(Instance& self, Request* request) {
  TRITONSERVER_Server* server;
  TRITONSERVER_InferenceRequest* inner;
  TRITONSERVER_ResponseAllocator* allocator;
  std::promise<TRITONSERVER_InferenceResponse*> promise;
  int32_t value = number(request);
  int64_t shape = 1;
  OK(TRITONBACKEND_ModelServer(self.model->handle, &server));
  TRY(TRITONSERVER_InferenceRequestNew(&inner, server, value < 0 ? "absent" : "late", -1));
  OK(TRITONSERVER_ResponseAllocatorNew(
      &allocator,
      [](auto, auto, size_t size, auto, auto, auto, void** buffer, auto, auto memory, auto device) -> Error* {
        *buffer = std::malloc(size), *memory = TRITONSERVER_MEMORY_CPU, *device = 0;
        return nullptr;
      },
      [](auto, void* buffer, auto, auto, auto, auto) -> Error* { return std::free(buffer), nullptr; }, nullptr));
  OK(TRITONSERVER_InferenceRequestAddInput(inner, "X", TRITONSERVER_TYPE_INT32, &shape, 1));
  OK(TRITONSERVER_InferenceRequestAppendInputData(inner, "X", &value, 4, TRITONSERVER_MEMORY_CPU, 0));
  OK(TRITONSERVER_InferenceRequestSetReleaseCallback(
      inner, [](auto sent, auto, auto) { OK(TRITONSERVER_InferenceRequestDelete(sent)); }, nullptr));
  OK(TRITONSERVER_InferenceRequestSetResponseCallback(
      inner, allocator, nullptr,
      [](auto response, auto, void* to) { static_cast<decltype(promise)*>(to)->set_value(response); }, &promise));
  auto future = promise.get_future();
  OK(TRITONSERVER_ServerInferAsync(server, inner, nullptr));
  TRITONSERVER_InferenceResponse* response = future.get();
  const char* name;
  TRITONSERVER_DataType datatype;
  const int64_t* dims;
  uint64_t rank;
  const void* base;
  size_t size;
  TRITONSERVER_MemoryType memory;
  int64_t device, version;
  void* userp;
  OK(TRITONSERVER_InferenceResponseError(response));
  OK(TRITONSERVER_InferenceResponseModel(response, &name, &version));
  OK(TRITONSERVER_InferenceResponseOutput(response, 0, &name, &datatype, &dims, &rank, &base, &size, &memory, &device,
                                          &userp));
  send(request, y(*static_cast<const int32_t*>(base) * 10 + version));
  OK(TRITONSERVER_InferenceResponseDelete(response));
  return TRITONSERVER_ResponseAllocatorDelete(allocator);
}

// Makes the mistake that X names.
void misbehave(Instance& self, Request* request) {
  TRITONBACKEND_Backend* backend;
  TRITONBACKEND_MemoryManager* manager;
  TRITONSERVER_Server* server;
  TRITONSERVER_Message* message;
  TRITONBACKEND_Output* output;
  Factory* factory;
  Response* response;
  void* buffer;
  Tensor tensor = y(1);
  switch (number(request)) {
    case 1: return;  // no response
    case 2: std::abort();
    case 3: return tensor.shape = {1000}, send(request, tensor);
    case 4: return tensor.shape = {-1, -1}, send(request, tensor);
    case 5: return tensor = text("abc"), tensor.data.pop_back(), send(request, tensor);
    case 6:
      OK(TRITONBACKEND_ResponseFactoryNew(&factory, request));
      OK(TRITONBACKEND_ResponseFactorySendFlags(factory, FINAL));
      return OK(TRITONBACKEND_ResponseFactoryDelete(factory));
    case 7: return fail(new_response(request), TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_INVALID_ARG, "not \xff this"));
    case 8:
      OK(TRITONBACKEND_ModelBackend(self.model->handle, &backend));
      OK(TRITONBACKEND_BackendMemoryManager(backend, &manager));
      OK(TRITONBACKEND_MemoryManagerAllocate(manager, &buffer, TRITONSERVER_MEMORY_CPU, 0, 64));
      OK(TRITONBACKEND_MemoryManagerFree(manager, buffer, TRITONSERVER_MEMORY_CPU, 0));
      return fail(new_response(request),
                  TRITONBACKEND_MemoryManagerAllocate(manager, &buffer, TRITONSERVER_MEMORY_GPU, 0, 64));
    case 9:
      OK(TRITONBACKEND_ModelServer(self.model->handle, &server));
      return fail(new_response(request), TRITONSERVER_ServerModelIndex(server, 0, &message));
    case 10:  // leaves its output unwritten
      response = new_response(request);
      OK(TRITONBACKEND_ResponseOutput(response, &output, "Y", tensor.datatype, tensor.shape.data(), 1));
      OK(TRITONBACKEND_OutputBuffer(output, &buffer, 4, nullptr, nullptr));
      return OK(TRITONBACKEND_ResponseSend(response, FINAL, nullptr));
    case 11:
      send(request, y(11));
      return log("a second response: " + code_of(TRITONBACKEND_ResponseSend(new_response(request), FINAL, nullptr)));
    case 12: self.is_ready = !self.is_ready; [[fallthrough]];
    default: return send(request, y(number(request)));
  }
}

void run(Instance& self, Request* request) {
  const std::string& name = self.model->name;
  uint32_t release = TRITONSERVER_REQUEST_RELEASE_ALL;
  Factory* factory;
  if (name == "late" || name == "late_sum") {
    return (void)self.threads.emplace_back([request, is_sum = name != "late"] {
      sleep_ms(5);
      is_sum ? accumulate(request) : send(request, y(number(request) + 1));
      OK(TRITONBACKEND_RequestRelease(request, TRITONSERVER_REQUEST_RELEASE_ALL));
    });
  } else if (name == "stream") {
    OK(TRITONBACKEND_ResponseFactoryNew(&factory, request));
    self.threads.emplace_back(stream, factory, number(request));
  } else if (name == "flag_later") {
    send(request, y(number(request)), 0);
    OK(TRITONBACKEND_ResponseFactoryNew(&factory, request));
    self.threads.emplace_back(stream, factory, 0);
  } else if (name == "iterate") {  // takes X turns, and reschedules from another thread
    const char* id;
    OK(TRITONBACKEND_RequestId(request, &id));
    int turn = ++self.turns[id];
    bool is_last = turn == number(request);
    send(request, y(turn), is_last ? FINAL : 0);
    return (void)self.threads.emplace_back([=] {
      sleep_ms(5);
      OK(TRITONBACKEND_RequestRelease(request, is_last ? release : uint32_t{TRITONSERVER_REQUEST_RELEASE_RESCHEDULE}));
    });
  } else if (name == "measure") {
    double value;
    OK(TRITONSERVER_MetricIncrement(self.model->metrics[0], number(request)));
    OK(TRITONSERVER_MetricSet(self.model->metrics[1], -number(request)));
    OK(TRITONSERVER_MetricObserve(self.model->metrics[2], number(request)));
    OK(TRITONSERVER_MetricValue(self.model->metrics[0], &value));
    uint64_t start = now();
    sleep_ms(60);
    uint64_t compute_start = now(), compute_end = now();
    send(request, y(value));
    OK(TRITONBACKEND_ModelInstanceReportStatistics(self.handle, request, true, start, compute_start, compute_end, now()));
    OK(TRITONBACKEND_ModelInstanceReportBatchStatistics(self.handle, 1, start, compute_start, compute_end, now()));
    log("for the verbose log", TRITONSERVER_LOG_VERBOSE);
  } else if (name == "caller") {
    if (Error* error = call(self, request)) fail(new_response(request), error);
  } else if (name == "view") {
    send(request, text(view(self, request)));
  } else if (name == "sum") {
    accumulate(request);
  } else if (name == "misbehave") {
    misbehave(self, request);
  } else {
    echo(request);
  }
  OK(TRITONBACKEND_RequestRelease(request, release));
}

// Gives a config without tensors an input, an output and a batch size.
Error* complete(TRITONBACKEND_Model* model) {
  bool is_wanted;
  TRITONSERVER_Message* message;
  std::string changed = R"({"max_batch_size": 4, "dynamic_batching": {},
      "input": [{"name": "X", "data_type": "TYPE_INT32", "dims": [-1]}],
      "output": [{"name": "X_OUT", "data_type": "TYPE_INT32", "dims": [-1]}]})";
  OK(TRITONBACKEND_ModelAutoCompleteConfig(model, &is_wanted));
  if (!is_wanted) return nullptr;
  OK(TRITONSERVER_MessageNewFromSerializedJson(&message, changed.data(), changed.size()));
  OK(TRITONBACKEND_ModelSetConfig(model, 1, message));
  OK(TRITONSERVER_MessageDelete(message));
  OK(TRITONBACKEND_ModelConfig(model, 1, &message));
  bool has_defaults = text_of(message).find("allow_ragged_batch") != std::string::npos;
  OK(TRITONSERVER_MessageDelete(message));
  return has_defaults ? nullptr : TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_INTERNAL, "the config lacks its defaults");
}

void add_metrics(Model& model) {
  const char* names[] = {"probe_total", "probe_level", "probe_sizes"};
  const double bounds[] = {1, 5};
  TRITONSERVER_MetricArgs* args;
  OK(TRITONSERVER_MetricArgsNew(&args));
  OK(TRITONSERVER_MetricArgsSetHistogram(args, bounds, 2));
  TRITONSERVER_Parameter* label = TRITONSERVER_ParameterNew("who", TRITONSERVER_PARAMETER_STRING, "probe");
  for (int kind = 0; kind < 3; kind++) {
    OK(TRITONSERVER_MetricFamilyNew(&model.families[kind], TRITONSERVER_MetricKind(kind), names[kind], "A test."));
    OK(TRITONSERVER_MetricNewWithArgs(&model.metrics[kind], model.families[kind],
                                      const_cast<const TRITONSERVER_Parameter**>(&label), 1, kind == 2 ? args : nullptr));
  }
  TRITONSERVER_ParameterDelete(label);
  OK(TRITONSERVER_MetricArgsDelete(args));
}

Instance& state_of(TRITONBACKEND_ModelInstance* instance) {
  void* state;
  OK(TRITONBACKEND_ModelInstanceState(instance, &state));
  return *static_cast<Instance*>(state);
}

Model& state_of(TRITONBACKEND_Model* model) {
  void* state;
  OK(TRITONBACKEND_ModelState(model, &state));
  return *static_cast<Model*>(state);
}

}  // namespace

Error* TRITONBACKEND_Initialize(TRITONBACKEND_Backend*) { return log("backend starts"), nullptr; }
Error* TRITONBACKEND_Finalize(TRITONBACKEND_Backend*) { return log("backend ends"), nullptr; }

Error* TRITONBACKEND_ModelInitialize(TRITONBACKEND_Model* handle) {
  const char* name;
  OK(TRITONBACKEND_ModelName(handle, &name));
  if (!std::strcmp(name, "refuses")) return TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_INVALID_ARG, "not this model");
  Model* model = new Model{name, handle};
  log("model starts");
  if (model->name == "measure") add_metrics(*model);
  OK(TRITONBACKEND_ModelSetState(handle, model));
  return model->name == "completed" ? complete(handle) : nullptr;
}

Error* TRITONBACKEND_ModelFinalize(TRITONBACKEND_Model* handle) {
  Model& model = state_of(handle);
  for (int kind = 0; kind < 3 && model.metrics[kind]; kind++) {
    OK(TRITONSERVER_MetricDelete(model.metrics[kind]));
    OK(TRITONSERVER_MetricFamilyDelete(model.families[kind]));
  }
  delete &model;
  return log("model ends"), nullptr;
}

Error* TRITONBACKEND_ModelInstanceInitialize(TRITONBACKEND_ModelInstance* handle) {
  TRITONBACKEND_Model* model;
  OK(TRITONBACKEND_ModelInstanceModel(handle, &model));
  log("instance starts");
  OK(TRITONBACKEND_ModelInstanceSetState(handle, new Instance{&state_of(model), handle}));
  if (state_of(model).name != "no_instance") return nullptr;
  return TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_INVALID_ARG, "not this instance");
}

Error* TRITONBACKEND_ModelInstanceFinalize(TRITONBACKEND_ModelInstance* handle) {
  for (std::thread& thread : state_of(handle).threads) thread.join();
  delete &state_of(handle);
  return log("instance ends"), nullptr;
}

Error* TRITONBACKEND_ModelInstanceReady(TRITONBACKEND_ModelInstance* handle) {
  return state_of(handle).is_ready ? nullptr : TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_UNAVAILABLE, "resting");
}

Error* TRITONBACKEND_ModelInstanceExecute(TRITONBACKEND_ModelInstance* handle, Request** requests, uint32_t count) {
  Instance& self = state_of(handle);
  if (self.model->name == "misbehave" && number(requests[0]) == 13) {
    return TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_UNAVAILABLE, "not this batch");
  }
  for (uint32_t i = 0; i < count; i++) run(self, requests[i]);
  return nullptr;
}

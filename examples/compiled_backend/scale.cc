// A compiled backend. It answers the FP32 input X with the output Y: X times the request's parameter `factor`, or 2.

#include <algorithm>
#include <cstring>
#include <memory>

#include "triton/core/tritonbackend.h"

#define TRY(call) \
  if (TRITONSERVER_Error* failed = (call)) return failed

namespace {

using Error = std::unique_ptr<TRITONSERVER_Error, decltype(&TRITONSERVER_ErrorDelete)>;

void log_if_failed(TRITONSERVER_Error* result) {
  if (Error error{result, TRITONSERVER_ErrorDelete}) {
    TRITONSERVER_ErrorDelete(
        TRITONSERVER_LogMessage(TRITONSERVER_LOG_ERROR, __FILE__, __LINE__, TRITONSERVER_ErrorMessage(result)));
  }
}

TRITONSERVER_Error* read_factor(TRITONBACKEND_Request* request, float* factor) {
  uint32_t count;
  TRY(TRITONBACKEND_RequestParameterCount(request, &count));
  for (uint32_t index = 0; index < count; index++) {
    const char* key;
    TRITONSERVER_ParameterType type;
    const void* value;
    TRY(TRITONBACKEND_RequestParameter(request, index, &key, &type, &value));
    if (std::strcmp(key, "factor") != 0) continue;
    if (type != TRITONSERVER_PARAMETER_INT) {
      return TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_INVALID_ARG, "factor must be a whole number");
    }
    *factor = static_cast<float>(*static_cast<const int64_t*>(value));
  }
  return nullptr;
}

TRITONSERVER_Error* scale(TRITONBACKEND_Request* request, TRITONBACKEND_Response* response) {
  float factor = 2;
  TRY(read_factor(request, &factor));

  TRITONBACKEND_Input* input;
  TRITONSERVER_DataType datatype;
  const int64_t* shape;
  uint32_t rank, part_count;
  uint64_t size;
  TRY(TRITONBACKEND_RequestInput(request, "X", &input));
  TRY(TRITONBACKEND_InputProperties(input, nullptr, &datatype, &shape, &rank, &size, &part_count));
  if (datatype != TRITONSERVER_TYPE_FP32) {
    return TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_UNSUPPORTED, "X must be FP32");
  }

  TRITONBACKEND_Output* output;
  void* buffer;
  TRITONSERVER_MemoryType memory = TRITONSERVER_MEMORY_CPU;
  int64_t device = 0;
  TRY(TRITONBACKEND_ResponseOutput(response, &output, "Y", datatype, shape, rank));
  TRY(TRITONBACKEND_OutputBuffer(output, &buffer, size, &memory, &device));

  // Despina gives an input in one part, and Triton in any number.
  char* end = static_cast<char*>(buffer);
  for (uint32_t index = 0; index < part_count; index++) {
    const void* part;
    uint64_t part_size;
    TRY(TRITONBACKEND_InputBuffer(input, index, &part, &part_size, &memory, &device));
    end = std::copy_n(static_cast<const char*>(part), part_size, end);
  }
  for (float* value = static_cast<float*>(buffer); value != reinterpret_cast<float*>(end); value++) *value *= factor;
  return nullptr;
}

TRITONSERVER_Error* answer(TRITONBACKEND_Request* request) {
  TRITONBACKEND_Response* response;
  TRY(TRITONBACKEND_ResponseNew(&response, request));
  Error error{scale(request, response), TRITONSERVER_ErrorDelete};  // it fails only this request
  return TRITONBACKEND_ResponseSend(response, TRITONSERVER_RESPONSE_COMPLETE_FINAL, error.get());
}

}  // namespace

TRITONSERVER_Error* TRITONBACKEND_Initialize(TRITONBACKEND_Backend*) {
  uint32_t major, minor;
  TRY(TRITONBACKEND_ApiVersion(&major, &minor));
  if (major == TRITONBACKEND_API_VERSION_MAJOR && minor >= TRITONBACKEND_API_VERSION_MINOR) return nullptr;
  return TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_UNSUPPORTED, "this backend was built for another API version");
}

TRITONSERVER_Error* TRITONBACKEND_ModelInstanceExecute(TRITONBACKEND_ModelInstance*, TRITONBACKEND_Request** requests,
                                                       const uint32_t count) {
  for (uint32_t index = 0; index < count; index++) {
    log_if_failed(answer(requests[index]));
    log_if_failed(TRITONBACKEND_RequestRelease(requests[index], TRITONSERVER_REQUEST_RELEASE_ALL));
  }
  return nullptr;
}

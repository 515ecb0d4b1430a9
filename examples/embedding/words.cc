// Loads the model `words`, prints its stream as it comes, and unloads it.  usage: words REPOSITORY

#include <future>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>

#include "triton/core/tritonserver.h"

namespace {

void Check(TRITONSERVER_Error* error) {
  if (!error) return;
  std::unique_ptr<TRITONSERVER_Error, decltype(&TRITONSERVER_ErrorDelete)> owned(error, TRITONSERVER_ErrorDelete);
  throw std::runtime_error(TRITONSERVER_ErrorMessage(error));
}

template <typename T>
using Owned = std::unique_ptr<T, TRITONSERVER_Error* (*)(T*)>;

template <typename T, typename Make, typename... Arguments>
Owned<T> New(Make make, TRITONSERVER_Error* (*destroy)(T*), Arguments... arguments) {
  T* made = nullptr;
  Check(make(&made, arguments...));
  return {made, destroy};
}

TRITONSERVER_Error* Allocate(TRITONSERVER_ResponseAllocator*, const char*, size_t size, TRITONSERVER_MemoryType,
                             int64_t, void*, void** buffer, void** buffer_userp, TRITONSERVER_MemoryType* type,
                             int64_t* id) {
  auto* bytes = new std::string(size, '\0');
  *buffer = bytes->data();
  *buffer_userp = bytes;
  *type = TRITONSERVER_MEMORY_CPU;
  *id = 0;
  return nullptr;
}

TRITONSERVER_Error* Release(TRITONSERVER_ResponseAllocator*, void*, void* bytes, size_t, TRITONSERVER_MemoryType,
                            int64_t) {
  delete static_cast<std::string*>(bytes);
  return nullptr;
}

// A BYTES element is its length, and then its bytes.
std::string Pack(const std::string& text) {
  const uint32_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

void Print(Owned<TRITONSERVER_InferenceResponse> response) {
  const char* name;
  TRITONSERVER_DataType datatype;
  const int64_t* shape;
  uint64_t rank;
  const void* data;
  size_t size;
  TRITONSERVER_MemoryType memory_type;
  int64_t memory_id;
  void* bytes;
  Check(TRITONSERVER_InferenceResponseError(response.get()));
  Check(TRITONSERVER_InferenceResponseOutput(response.get(), 0, &name, &datatype, &shape, &rank, &data, &size,
                                             &memory_type, &memory_id, &bytes));
  std::cout << static_cast<std::string*>(bytes)->substr(sizeof(uint32_t)) << std::endl;
}

struct Stream {
  std::exception_ptr failure;
  std::promise<void> ended, released;
};

void OnResponse(TRITONSERVER_InferenceResponse* response, const uint32_t flags, void* userp) {
  auto& stream = *static_cast<Stream*>(userp);
  try {  // an exception must not leave a callback
    if (response) Print({response, TRITONSERVER_InferenceResponseDelete});
  } catch (...) {
    stream.failure = std::current_exception();
  }
  if (flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL) stream.ended.set_value();
}

void OnRelease(TRITONSERVER_InferenceRequest*, const uint32_t, void* userp) {
  static_cast<Stream*>(userp)->released.set_value();
}

void Run(const char* repository) {
  Stream stream;  // before the server, which waits for its callbacks when it is deleted
  auto options = New(TRITONSERVER_ServerOptionsNew, TRITONSERVER_ServerOptionsDelete);
  Check(TRITONSERVER_ServerOptionsSetModelRepositoryPath(options.get(), repository));
  Check(TRITONSERVER_ServerOptionsSetModelControlMode(options.get(), TRITONSERVER_MODEL_CONTROL_EXPLICIT));
  Check(TRITONSERVER_ServerOptionsSetLogInfo(options.get(), false));
  auto server = New(TRITONSERVER_ServerNew, TRITONSERVER_ServerDelete, options.get());
  Check(TRITONSERVER_ServerLoadModel(server.get(), "words"));

  const std::string prompt = Pack("one word at a time");
  const int64_t shape[] = {1};
  auto allocator =
      New(TRITONSERVER_ResponseAllocatorNew, TRITONSERVER_ResponseAllocatorDelete, Allocate, Release, nullptr);
  auto request = New(TRITONSERVER_InferenceRequestNew, TRITONSERVER_InferenceRequestDelete, server.get(), "words", -1);
  Check(TRITONSERVER_InferenceRequestAddInput(request.get(), "text_input", TRITONSERVER_TYPE_BYTES, shape, 1));
  Check(TRITONSERVER_InferenceRequestAppendInputData(request.get(), "text_input", prompt.data(), prompt.size(),
                                                     TRITONSERVER_MEMORY_CPU, 0));
  Check(TRITONSERVER_InferenceRequestSetReleaseCallback(request.get(), OnRelease, &stream));
  Check(TRITONSERVER_InferenceRequestSetResponseCallback(request.get(), allocator.get(), nullptr, OnResponse, &stream));
  Check(TRITONSERVER_ServerInferAsync(server.get(), request.get(), nullptr));
  stream.ended.get_future().wait();
  stream.released.get_future().wait();
  if (stream.failure) std::rethrow_exception(stream.failure);

  Check(TRITONSERVER_ServerUnloadModel(server.get(), "words"));
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw std::runtime_error("usage: words REPOSITORY");
    Run(argv[1]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << std::endl;
    return 1;
  }
}

/* A server's options are a list of flags. */

#include <inttypes.h>

#include "internal.h"

__attribute__((format(printf, 2, 3))) static Error* add(Options* options, const char* format, ...) {
  REQUIRE(options);
  va_list arguments;
  va_start(arguments, format);
  *(char**)APPEND(options->flags, options->flag_count) = formatted(format, arguments);
  va_end(arguments);
  return NULL;
}

static Error* add_choice(Options* options, const char* flag, unsigned choice, const char* const* names,
                         unsigned count) {
  return choice < count ? add(options, "--%s=%s", flag, names[choice]) : invalid("%u is no value for %s", choice, flag);
}

Error* TRITONSERVER_ServerOptionsNew(Options** options) {
  REQUIRE(options);
  *options = zeroed(1, sizeof **options);
  return NULL;
}

Error* TRITONSERVER_ServerOptionsDelete(Options* options) {
  if (!options) return NULL;
  for (size_t i = 0; i < options->flag_count; i++) free(options->flags[i]);
  free(options->flags);
  free(options);
  return NULL;
}

Error* DESPINA_ServerOptionsAddFlag(Options* options, const char* flag) {
  REQUIRE(flag);
  return add(options, "%s", flag);
}

#define TEXT(Name, flag)                                                           \
  Error* TRITONSERVER_ServerOptionsSet##Name(Options* options, const char* text) { \
    REQUIRE(text);                                                                 \
    return add(options, "--" flag "=%s", text);                                    \
  }
#define NUMBER(Name, flag, type, format)                                     \
  Error* TRITONSERVER_ServerOptionsSet##Name(Options* options, type value) { \
    return add(options, "--" flag "=%" format, value);                       \
  }
#define SWITCH(Name, flag) NUMBER(Name, flag, bool, "d")

TEXT(ModelRepositoryPath, "model-repository")
TEXT(StartupModel, "load-model")
TEXT(ServerId, "id")
TEXT(ModelConfigName, "model-config-name")
TEXT(BackendDirectory, "backend-directory")
TEXT(LogFile, "log-file")
TEXT(RepoAgentDirectory, "repoagent-directory")
TEXT(CacheDirectory, "cache-directory")
SWITCH(StrictModelConfig, "strict-model-config")
SWITCH(ModelNamespacing, "model-namespacing")
SWITCH(ExitOnError, "exit-on-error")
SWITCH(StrictReadiness, "strict-readiness")
SWITCH(LogInfo, "log-info")
SWITCH(LogWarn, "log-warning")
SWITCH(LogError, "log-error")
SWITCH(Metrics, "allow-metrics")
SWITCH(GpuMetrics, "allow-gpu-metrics")
SWITCH(CpuMetrics, "allow-cpu-metrics")
SWITCH(EnablePeerAccess, "enable-peer-access")
NUMBER(ModelLoadThreadCount, "model-load-thread-count", unsigned, "u")
NUMBER(ModelLoadRetryCount, "model-load-retry-count", unsigned, "u")
NUMBER(ExitTimeout, "exit-timeout-secs", unsigned, "u")
NUMBER(BufferManagerThreadCount, "buffer-manager-thread-count", unsigned, "u")
NUMBER(LogVerbose, "log-verbose", int, "d")
NUMBER(ResponseCacheByteSize, "response-cache-byte-size", uint64_t, PRIu64)
NUMBER(MetricsInterval, "metrics-interval-ms", uint64_t, PRIu64)
NUMBER(PinnedMemoryPoolByteSize, "pinned-memory-pool-byte-size", uint64_t, PRIu64)
NUMBER(MinSupportedComputeCapability, "min-supported-compute-capability", double, "g")

Error* TRITONSERVER_ServerOptionsSetModelControlMode(Options* options, TRITONSERVER_ModelControlMode mode) {
  return add_choice(options, "model-control-mode", mode, (const char*[]){"none", "poll", "explicit"}, 3);
}

Error* TRITONSERVER_ServerOptionsSetRateLimiterMode(Options* options, TRITONSERVER_RateLimitMode mode) {
  return add_choice(options, "rate-limit", mode, (const char*[]){"off", "execution_count"}, 2);
}

Error* TRITONSERVER_ServerOptionsSetLogFormat(Options* options, const TRITONSERVER_LogFormat format) {
  return add_choice(options, "log-format", format, (const char*[]){"default", "ISO8601"}, 2);
}

Error* TRITONSERVER_ServerOptionsAddRateLimiterResource(Options* options, const char* name, const size_t count,
                                                        const int device) {
  REQUIRE(name);
  if (device < 0) return add(options, "--rate-limit-resource=%s:%zu", name, count);
  return add(options, "--rate-limit-resource=%s:%zu:%d", name, count, device);
}

Error* TRITONSERVER_ServerOptionsSetCacheConfig(Options* options, const char* cache_name, const char* config_json) {
  REQUIRE(cache_name);
  REQUIRE(config_json);
  return add(options, "--cache-json=%s,%s", cache_name, config_json);
}

Error* TRITONSERVER_ServerOptionsSetBackendConfig(Options* options, const char* backend_name, const char* setting,
                                                  const char* value) {
  REQUIRE(backend_name);
  REQUIRE(setting);
  REQUIRE(value);
  return add(options, "--backend-config=%s,%s=%s", backend_name, setting, value);
}

Error* TRITONSERVER_ServerOptionsSetMetricsConfig(Options* options, const char* name, const char* setting,
                                                  const char* value) {
  (void)name; /* Triton has only the group "" */
  REQUIRE(setting);
  REQUIRE(value);
  return add(options, "--metrics-config=%s=%s", setting, value);
}

Error* TRITONSERVER_ServerOptionsSetCudaMemoryPoolByteSize(Options* options, int gpu_device, uint64_t size) {
  return add(options, "--cuda-memory-pool-byte-size=%d:%" PRIu64, gpu_device, size);
}

/* What a backend reports: log lines, statistics, traces and custom metrics. */

#include "backend.h"

#pragma GCC diagnostic ignored "-Wunused-parameter" /* many of these take what the server measures for itself */

/* ---- The log ---- */

atomic_bool is_verbose;

bool TRITONSERVER_LogIsEnabled(TRITONSERVER_LogLevel level) { return level != TRITONSERVER_LOG_VERBOSE || is_verbose; }

Error* TRITONSERVER_LogMessage(TRITONSERVER_LogLevel level, const char* file, const int line, const char* message) {
  REQUIRE(message);
  if ((unsigned)level > TRITONSERVER_LOG_VERBOSE) return invalid("%d is not a TRITONSERVER_LogLevel", (int)level);
  if (!TRITONSERVER_LogIsEnabled(level)) return NULL;
  PyGILState_STATE gil = enter_python();
  return leave_python(gil, PyObject_CallMethod(bridge, "write_log", "iy", (int)level, message));
}

/* ---- Statistics ---- */

Error* TRITONBACKEND_ModelInstanceReportBatchStatistics(Instance* instance, const uint64_t batch_size,
                                                        const uint64_t start_ns, const uint64_t compute_start_ns,
                                                        const uint64_t compute_end_ns, const uint64_t end_ns) {
  REQUIRE(instance);
  instance->compute_start_ns = compute_start_ns;
  instance->compute_end_ns = compute_end_ns;
  return NULL;
}

Error* TRITONBACKEND_ModelInstanceReportStatistics(Instance* instance, TRITONBACKEND_Request* request,
                                                   const bool success, const uint64_t start_ns,
                                                   const uint64_t compute_start_ns, const uint64_t compute_end_ns,
                                                   const uint64_t end_ns) {
  REQUIRE(instance);
  if (success && !instance->compute_start_ns) instance->compute_start_ns = compute_start_ns;
  if (success && instance->compute_end_ns < compute_end_ns) instance->compute_end_ns = compute_end_ns;
  return NULL;
}

#define NO_EFFECT(name, ...) \
  Error* TRITONBACKEND_Model##name(__VA_ARGS__) { return NULL; }

typedef TRITONBACKEND_ModelInstanceResponseStatistics Statistics;

Error* TRITONBACKEND_ModelInstanceResponseStatisticsNew(Statistics** statistics) {
  static char nothing;
  GIVE(statistics, (Statistics*)&nothing);
  return NULL;
}

NO_EFFECT(InstanceResponseStatisticsDelete, Statistics* statistics)
NO_EFFECT(InstanceResponseStatisticsSetModelInstance, Statistics* statistics, Instance* instance)
NO_EFFECT(InstanceResponseStatisticsSetResponseFactory, Statistics* statistics, TRITONBACKEND_ResponseFactory* factory)
NO_EFFECT(InstanceResponseStatisticsSetResponseStart, Statistics* statistics, uint64_t ns)
NO_EFFECT(InstanceResponseStatisticsSetComputeOutputStart, Statistics* statistics, uint64_t ns)
NO_EFFECT(InstanceResponseStatisticsSetResponseEnd, Statistics* statistics, uint64_t ns)
NO_EFFECT(InstanceResponseStatisticsSetError, Statistics* statistics, Error* error)
NO_EFFECT(InstanceReportResponseStatistics, Statistics* statistics)
NO_EFFECT(InstanceReportMemoryUsage, Instance* instance, Attributes** usage, uint32_t count)
NO_EFFECT(ReportMemoryUsage, TRITONBACKEND_Model* model, Attributes** usage, uint32_t count)

/* ---- Traces ---- */

#define NO_TRACE(name, ...)                                                                   \
  Error* TRITONSERVER_InferenceTrace##name(TRITONSERVER_InferenceTrace* trace, ##__VA_ARGS__) { \
    return unsupported("%s: Despina gives a compiled backend no trace", __func__);            \
  }

NO_TRACE(Context, const char** context)
NO_TRACE(SetContext, const char* context)
NO_TRACE(Delete)
NO_TRACE(Id, uint64_t* id)
NO_TRACE(ParentId, uint64_t* id)
NO_TRACE(ModelName, const char** name)
NO_TRACE(ModelVersion, int64_t* version)
NO_TRACE(RequestId, const char** id)
NO_TRACE(ReportActivity, uint64_t ns, const char* name)
NO_TRACE(SpawnChildTrace, TRITONSERVER_InferenceTrace** child)

/* ---- Custom metrics. Each holds its object of pb_utils. ---- */

struct TRITONSERVER_Metric {
  PyObject* python;
  TRITONSERVER_MetricKind kind;
};

struct TRITONSERVER_MetricFamily {
  TRITONSERVER_Metric held;
};

struct TRITONSERVER_MetricArgs {
  char* bounds; /* doubles */
  size_t size;
};

/* Returns a new metric or family that holds `python`, or NULL if that is. */
static void* wrap(PyObject* python, TRITONSERVER_MetricKind kind) {
  return python ? copy_of(&(TRITONSERVER_Metric){Py_NewRef(python), kind}, sizeof(TRITONSERVER_Metric)) : NULL;
}

Error* TRITONSERVER_MetricFamilyNew(TRITONSERVER_MetricFamily** family, const TRITONSERVER_MetricKind kind,
                                    const char* name, const char* description) {
  REQUIRE(family);
  REQUIRE(name);
  REQUIRE(description);
  PyGILState_STATE gil = enter_python();
  PyObject* python = PyObject_CallMethod(bridge, "new_metric_family", "ssi", name, description, (int)kind);
  *family = wrap(python, kind);
  return leave_python(gil, python);
}

Error* TRITONSERVER_MetricNewWithArgs(TRITONSERVER_Metric** metric, TRITONSERVER_MetricFamily* family,
                                      const Parameter** labels, const uint64_t count,
                                      const TRITONSERVER_MetricArgs* args) {
  REQUIRE(metric);
  REQUIRE(family);
  if (count) REQUIRE(labels);
  PyGILState_STATE gil = enter_python();
  PyObject* python =
      PyObject_CallMethod(bridge, "new_metric", "ONy#", family->held.python, parameters_as_dict(labels, count),
                          args ? args->bounds : NULL, (Py_ssize_t)(args ? args->size : 0));
  *metric = wrap(python, family->held.kind);
  return leave_python(gil, python);
}

Error* TRITONSERVER_MetricNew(TRITONSERVER_Metric** metric, TRITONSERVER_MetricFamily* family, const Parameter** labels,
                              const uint64_t count) {
  return TRITONSERVER_MetricNewWithArgs(metric, family, labels, count, NULL);
}

Error* TRITONSERVER_MetricDelete(TRITONSERVER_Metric* metric) {
  if (metric) leave_python(enter_python(), metric->python);
  free(metric);
  return NULL;
}

Error* TRITONSERVER_MetricFamilyDelete(TRITONSERVER_MetricFamily* family) {
  return family ? TRITONSERVER_MetricDelete(&family->held) : NULL;
}

GETTER(TRITONSERVER_GetMetricFamilyKind, TRITONSERVER_MetricFamily, TRITONSERVER_MetricKind, self->held.kind)
GETTER(TRITONSERVER_GetMetricKind, TRITONSERVER_Metric, TRITONSERVER_MetricKind, self->kind)

Error* TRITONSERVER_MetricArgsNew(TRITONSERVER_MetricArgs** args) {
  REQUIRE(args);
  *args = zeroed(1, sizeof **args);
  return NULL;
}

Error* TRITONSERVER_MetricArgsSetHistogram(TRITONSERVER_MetricArgs* args, const double* buckets, const uint64_t count) {
  REQUIRE(args);
  if (count) REQUIRE(buckets);
  free(args->bounds);
  args->size = count * sizeof *buckets;
  args->bounds = copy_of(buckets, args->size);
  return NULL;
}

Error* TRITONSERVER_MetricArgsDelete(TRITONSERVER_MetricArgs* args) {
  if (args) free(args->bounds);
  free(args);
  return NULL;
}

static Error* update(TRITONSERVER_Metric* metric, const char* operation, double value) {
  REQUIRE(metric);
  PyGILState_STATE gil = enter_python();
  return leave_python(gil, PyObject_CallMethod(metric->python, operation, "d", value));
}

Error* TRITONSERVER_MetricIncrement(TRITONSERVER_Metric* metric, double by) { return update(metric, "increment", by); }
Error* TRITONSERVER_MetricSet(TRITONSERVER_Metric* metric, double value) { return update(metric, "set", value); }
Error* TRITONSERVER_MetricObserve(TRITONSERVER_Metric* metric, double value) { return update(metric, "observe", value); }

Error* TRITONSERVER_MetricValue(TRITONSERVER_Metric* metric, double* value) {
  REQUIRE(metric);
  REQUIRE(value);
  PyGILState_STATE gil = enter_python();
  PyObject* result = PyObject_CallMethod(metric->python, "value", NULL);
  if (result) *value = PyFloat_AsDouble(result);
  return leave_python(gil, result);
}

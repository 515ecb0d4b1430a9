/* Errors, messages, parameters and the names of things. */

#include "internal.h"

struct TRITONSERVER_Error {
  TRITONSERVER_Error_Code code;
  char* message;
};

static const char* const datatype_names[] = {"<invalid>", "BOOL", "UINT8", "UINT16", "UINT32",
                                             "UINT64",    "INT8", "INT16", "INT32",  "INT64",
                                             "FP16",      "FP32", "FP64",  "BYTES",  "BF16"};
static const uint32_t datatype_sizes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 0, 2};
static const char* const memory_names[] = {"CPU", "CPU_PINNED", "GPU"};
static const char* const parameter_names[] = {"STRING", "INT", "BOOL", "DOUBLE", "BYTES"};
static const char* const error_names[] = {"Unknown",     "Internal",    "Not found",      "Invalid argument",
                                          "Unavailable", "Unsupported", "Already exists", "Cancelled"};

static void* or_abort(void* memory) {
  if (!memory) {
    fputs("libdespina: out of memory\n", stderr);
    abort();
  }
  return memory;
}

void* zeroed(size_t count, size_t size) { return or_abort(calloc(count ? count : 1, size)); }

void* resized(void* items, size_t count, size_t size) { return or_abort(realloc(items, count * size)); }

char* copy_of(const void* bytes, size_t size) {
  char* copy = zeroed(size + 1, 1);
  return size ? memcpy(copy, bytes, size) : copy;
}

char* formatted(const char* format, va_list arguments) {
  char* text;
  return or_abort(vasprintf(&text, format, arguments) < 0 ? NULL : text);
}

void replace_text(char** text, const char* replacement) {
  char* old = *text; /* freed last, since it may be the replacement */
  *text = replacement ? copy_of(replacement, strlen(replacement)) : NULL;
  free(old);
}

Error* failure(TRITONSERVER_Error_Code code, const char* format, ...) {
  Error* error = zeroed(1, sizeof *error);
  va_list arguments;
  va_start(arguments, format);
  error->code = code;
  error->message = formatted(format, arguments);
  va_end(arguments);
  return error;
}

Error* out_of_bounds(uint32_t index, size_t count, const char* what) {
  return invalid("out of bounds index %u: there are %zu %s", index, count, what);
}

Error* TRITONSERVER_ApiVersion(uint32_t* major, uint32_t* minor) {
  REQUIRE(major);
  REQUIRE(minor);
  *major = TRITONSERVER_API_VERSION_MAJOR;
  *minor = TRITONSERVER_API_VERSION_MINOR;
  return NULL;
}

const char* TRITONSERVER_DataTypeString(TRITONSERVER_DataType datatype) { return NAME_IN(datatype_names, datatype); }

TRITONSERVER_DataType TRITONSERVER_StringToDataType(const char* name) {
  for (size_t code = 1; name && code < COUNT(datatype_names); code++) {
    if (!strcmp(name, datatype_names[code])) return (TRITONSERVER_DataType)code;
  }
  return TRITONSERVER_TYPE_INVALID;
}

uint32_t TRITONSERVER_DataTypeByteSize(TRITONSERVER_DataType datatype) {
  return (size_t)datatype < COUNT(datatype_sizes) ? datatype_sizes[datatype] : 0;
}

const char* TRITONSERVER_MemoryTypeString(TRITONSERVER_MemoryType type) { return NAME_IN(memory_names, type); }

Error* TRITONSERVER_ErrorNew(TRITONSERVER_Error_Code code, const char* message) {
  return failure(code, "%s", message ? message : "");
}

void TRITONSERVER_ErrorDelete(Error* error) {
  if (error) free(error->message);
  free(error);
}

TRITONSERVER_Error_Code TRITONSERVER_ErrorCode(Error* error) {
  return error ? error->code : TRITONSERVER_ERROR_UNKNOWN;
}

const char* TRITONSERVER_ErrorCodeString(Error* error) { return NAME_IN(error_names, TRITONSERVER_ErrorCode(error)); }

const char* TRITONSERVER_ErrorMessage(Error* error) { return error ? error->message : ""; }

const char* TRITONSERVER_ParameterTypeString(TRITONSERVER_ParameterType type) { return NAME_IN(parameter_names, type); }

static Parameter* named_parameter(const char* name, TRITONSERVER_ParameterType type) {
  Parameter* parameter = zeroed(1, sizeof *parameter);
  replace_text(&parameter->name, name);
  parameter->type = type;
  return parameter;
}

Parameter* TRITONSERVER_ParameterNew(const char* name, const TRITONSERVER_ParameterType type, const void* value) {
  if (!name || !value || (unsigned)type >= TRITONSERVER_PARAMETER_BYTES) return NULL;
  Parameter* parameter = named_parameter(name, type);
  if (type == TRITONSERVER_PARAMETER_STRING) replace_text(&parameter->value.text, value);
  if (type == TRITONSERVER_PARAMETER_INT) parameter->value.integer = *(const int64_t*)value;
  if (type == TRITONSERVER_PARAMETER_BOOL) parameter->value.truth = *(const bool*)value;
  if (type == TRITONSERVER_PARAMETER_DOUBLE) parameter->value.real = *(const double*)value;
  return parameter;
}

Parameter* TRITONSERVER_ParameterBytesNew(const char* name, const void* bytes, const uint64_t size) {
  if (!name || (size && !bytes)) return NULL;
  Parameter* parameter = named_parameter(name, TRITONSERVER_PARAMETER_BYTES);
  parameter->value.bytes = bytes;
  parameter->size = size;
  return parameter;
}

void TRITONSERVER_ParameterDelete(Parameter* parameter) {
  if (!parameter) return;
  if (parameter->type == TRITONSERVER_PARAMETER_STRING) free(parameter->value.text);
  free(parameter->name);
  free(parameter);
}

Parameter* read_parameter(const char* name, PyObject* value) {
  if (PyBytes_Check(value))
    return TRITONSERVER_ParameterNew(name, TRITONSERVER_PARAMETER_STRING, PyBytes_AS_STRING(value));
  if (PyBool_Check(value))
    return TRITONSERVER_ParameterNew(name, TRITONSERVER_PARAMETER_BOOL, &(bool){value == Py_True});
  if (PyFloat_Check(value)) {
    return TRITONSERVER_ParameterNew(name, TRITONSERVER_PARAMETER_DOUBLE, &(double){PyFloat_AS_DOUBLE(value)});
  }
  return TRITONSERVER_ParameterNew(name, TRITONSERVER_PARAMETER_INT,
                                   &(int64_t){(int64_t)PyLong_AsUnsignedLongLongMask(value)});
}

const void* value_of(const Parameter* parameter) {
  return parameter->type == TRITONSERVER_PARAMETER_STRING ? (const void*)parameter->value.text : &parameter->value;
}

static PyObject* parameter_value(const Parameter* parameter) {
  switch (parameter->type) {
    case TRITONSERVER_PARAMETER_STRING:
      return PyUnicode_FromString(parameter->value.text);
    case TRITONSERVER_PARAMETER_INT:
      return PyLong_FromLongLong(parameter->value.integer);
    case TRITONSERVER_PARAMETER_BOOL:
      return PyBool_FromLong(parameter->value.truth);
    case TRITONSERVER_PARAMETER_DOUBLE:
      return PyFloat_FromDouble(parameter->value.real);
    default:
      return PyBytes_FromStringAndSize(parameter->value.bytes, (Py_ssize_t)parameter->size);
  }
}

PyObject* parameters_as_dict(const Parameter* const* parameters, size_t count) {
  PyObject* dict = PyDict_New();
  for (size_t i = 0; dict && i < count; i++) {
    PyObject* value = parameter_value(parameters[i]);
    if (!value || PyDict_SetItemString(dict, parameters[i]->name, value) < 0) Py_CLEAR(dict);
    Py_XDECREF(value);
  }
  return dict;
}

Error* TRITONSERVER_MessageNewFromSerializedJson(TRITONSERVER_Message** message, const char* base, size_t size) {
  REQUIRE(message);
  REQUIRE(base);
  *message = zeroed(1, sizeof **message);
  **message = (TRITONSERVER_Message){copy_of(base, size), size};
  return NULL;
}

Error* TRITONSERVER_MessageSerializeToJson(TRITONSERVER_Message* message, const char** base, size_t* byte_size) {
  REQUIRE(message);
  REQUIRE(base);
  REQUIRE(byte_size);
  *base = message->text;
  *byte_size = message->size;
  return NULL;
}

Error* TRITONSERVER_MessageDelete(TRITONSERVER_Message* message) {
  if (message) free(message->text);
  free(message);
  return NULL;
}

Error* TRITONSERVER_MetricsFormatted(TRITONSERVER_Metrics* metrics, TRITONSERVER_MetricFormat format, const char** base,
                                     size_t* byte_size) {
  REQUIRE(metrics);
  if (format != TRITONSERVER_METRIC_PROMETHEUS) return invalid("the only format is TRITONSERVER_METRIC_PROMETHEUS");
  return TRITONSERVER_MessageSerializeToJson(&metrics->page, base, byte_size);
}

Error* TRITONSERVER_MetricsDelete(TRITONSERVER_Metrics* metrics) {
  if (metrics) free(metrics->page.text);
  free(metrics);
  return NULL;
}

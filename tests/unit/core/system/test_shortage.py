import errno
import os
import shutil

import pytest

from despina.core.system.shortage import reports_shortage


@pytest.mark.parametrize("name", ["ENOMEM", "ENOSPC", "EDQUOT", "EMFILE", "ENFILE", "EAGAIN", "ENOBUFS"])
def test_the_systems_errors_count_in_each_spelling(name):
    number = getattr(errno, name)
    error = OSError(number, os.strerror(number), "/tmp/file")
    copies = [shutil.Error([("/it's", "/tmp/b", str(each))]) for each in (error, OSError(*error.args))]
    ours = f"the folder /opt/ml cannot be read ({error.strerror}); check it"
    for text in (str(error), repr(error), ours, *(f"Error: {each}" for each in copies)):
        assert reports_shortage(f"failed to load 'm': version 1: {text}"), text


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "OOM when allocating tensor",
        "OOMKilled",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "CUDNN_STATUS_NOT_INITIALIZED",
        "Dst tensor is not initialized",
        "std::bad_alloc",
        "DefaultCPUAllocator: not enough memory",
        "memory allocation of 1024 bytes failed",
        "ImportError: libtorch.so: failed to map segment from shared object",
        "RuntimeError: can't start new thread",
        repr(RuntimeError("can't start new thread")),
        "pthread_create failed, error code: 11",
        "the GPU has memory left for a key/value cache of only 5 tokens",
    ],
)
def test_a_frameworks_words_count(text):
    assert reports_shortage(text)


@pytest.mark.parametrize(
    "text",
    [
        "BLOOM needs a tokenizer",
        "ROOM and ZOOM are missing",
        "could not convert string to float: 'No space left on device'",
        "got (28, 'Too many open files')",
        "ValueError: ['a', 'b', '[Errno 28] No space left on device']",
        "ValueError: " + repr("Error: [('a', 'b', '[Errno 28] No space left on device')]"),
        "Error: [('a', 'b', \"[Errno 13] Permission denied: 'out of memory'\")]",
        "[Errno 2] No such file or directory: '/opt/out_of_memory'",
    ],
)
def test_other_errors_and_quoted_words_do_not(text):
    assert not reports_shortage(text)

import pytest

from despina.core.spelling import meant_name

KNOWN = """
model_type threshold predict_proba intra_op_thread_count inter_op_thread_count NUM_THREADS HINT_BF16 max_batch_size
max_queue_delay_microseconds max_model_len max_tokens min_tokens top_k top_p model tokenizer tokenizer_revision dtype
seed name input dims label_filename TYPE_FP16 TYPE_FP64 TYPE_INT8 KIND_GPU cpu_nthread kv_cache_memory_bytes
"""
MISSPELT = {
    "modeltype": "model_type",
    "Model-Type": "model_type",
    "treshold": "threshold",
    "predict_probas": "predict_proba",
    "intra_op_threads": "intra_op_thread_count",
    "num_threads": "NUM_THREADS",
    "max_batch_sze": "max_batch_size",
    "max_queue_delay": "max_queue_delay_microseconds",
    "max_model_length": "max_model_len",
    "topk": "top_k",
    "nmae": "name",
    "inputs": "input",
    "dim": "dims",
    "label_file": "label_filename",
}
OTHER_MEANINGS = """
storage_type model_dtype model_name model_version transfer_threshold threads_per_tree metadata NUM_STREAMS HINT_FP16
min_batch_size max_batch_delay max_queue_delay_nanoseconds max_queue_size max_model_size top_a mode token
tokenizer_mode type speed output TYPE_FP8 TYPE_INT4 KIND_TPU gpu_nthread kv_cache_dtype op_thread_count _
"""


@pytest.mark.parametrize("written", MISSPELT)
def test_a_misspelling_is_recognised(written):
    assert meant_name(written, KNOWN.split()) == MISSPELT[written]


@pytest.mark.parametrize("written", [*OTHER_MEANINGS.split(), ""])
def test_a_name_with_another_meaning_is_not_one(written):
    assert meant_name(written, KNOWN.split()) is None


def test_there_is_no_guess_between_two():
    assert meant_name("int_op_thread_count", KNOWN.split()) is None

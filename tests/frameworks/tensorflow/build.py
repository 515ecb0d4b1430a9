"""Saves the tests' models in the folder that is given, with what TensorFlow itself computes for some inputs.

It runs as a program of its own, so that pytest's process does not hold TensorFlow beside the other frameworks.
"""

import contextlib
import os
import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.random((3, 3), np.float32)
TYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
CASES = {}


def spec(name, shape, dtype=tf.float32):
    return tf.TensorSpec(shape, dtype, name)


def save(name, function, *specs, tracks=(), **example):
    """Saves a function as a SavedModel of TensorFlow 2."""
    module = tf.Module()
    module.tracks, module.serve = list(tracks), tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(module, name, signatures=module.serve)
    if example:
        results = module.serve(*example.values())
        CASES[name] = example, {key: np.asarray(value) for key, value in results.items()}


@contextlib.contextmanager
def graph_def(name):
    with tf.Graph().as_default() as graph:
        yield graph
    Path(name).write_bytes(graph.as_graph_def().SerializeToString())


def keras_models():
    layers = keras.layers
    stack = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Dropout(0.5), layers.Flatten(), layers.Dense(5)]
    model = keras.Sequential([keras.Input((8, 8, 3), name="image"), *stack])
    model.export("keras", verbose=False)
    model.save("net.keras")
    images = RANDOM.random((4, 8, 8, 3), np.float32)
    CASES["keras"] = {"image": images}, {"output_0": model(images).numpy()}

    words = layers.TextVectorization(vocabulary=["a", "cat", "dog"], output_sequence_length=4)
    stack = [words, layers.Embedding(5, 3, mask_zero=True), layers.LSTM(2)]
    model = keras.Sequential([keras.Input((1,), dtype="string", name="text"), *stack])
    model.export("keras_text", verbose=False)
    texts = np.array([[b"A cat!"], [b"dog eats a dog bone"]], object)
    CASES["keras_text"] = {"text": texts}, {"output_0": model(tf.constant(texts)).numpy()}

    words = layers.TextVectorization(vocabulary=["a", "cat", "dog"])  # pads to the longest text of the batch
    stack = [words, layers.Embedding(5, 3), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((1,), dtype="string", name="text"), *stack])
    model.export("padded", verbose=False)
    CASES["padded"] = texts, [model(tf.constant(text[None])).numpy() for text in texts]

    def count_words(texts):  # with the padding
        dense = tf.sparse.to_dense(v1.string_split(texts[:, 0]))
        return {"output_0": tf.reduce_sum(tf.ones_like(dense, tf.float32), 1, keepdims=True)}

    save("padded_sparse", count_words, spec("text", [None, 1], tf.string))
    CASES["padded_sparse"] = texts, np.float32([[[2]], [[5]]])

    seed = keras.random.SeedGenerator(1)
    noisy = lambda x: {"Y": x + keras.random.normal([1], seed=seed)}  # noqa: E731
    save("noisy", noisy, spec("X", [1]), tracks=[seed.state.value])


def functions():
    values = {name: np.array([1, 0, 100]).astype(tf.as_dtype(name).as_numpy_dtype) for name in TYPES}
    reverse = lambda *given: {f"{name}_out": each[::-1] for name, each in zip(TYPES, given, strict=True)}  # noqa: E731
    save("types", reverse, *(spec(name, [3], name) for name in TYPES), **values)
    texts = np.array([[b"\xff\0a\0", b""], ["é".encode(), b"\0"]], object)
    save("strings", lambda s: {"Y": s + "\0", "N": tf.strings.length(s)}, spec("S", [None, 2], tf.string), S=texts)
    save("to_number", lambda s: {"Y": tf.strings.to_number(s)}, spec("S", [None, 1], tf.string))
    save("scalars", lambda x, s: {"Y": x * 2, "T": s + "!\0"}, spec("X", []), spec("S", [], tf.string))
    save("any_rank", lambda x: {"Y": x + 1}, spec("X", None), X=ROWS)
    two = lambda a, b: {"SUM": a + b[:, None], "TOP": tf.reduce_max(a, 1)}  # noqa: E731
    save("two", two, spec("A", [None, 3]), spec("B", [None]))
    save("lookup", lambda i: {"Y": tf.gather([10.0, 20.0], i)}, spec("I", [None, 1], tf.int32))
    save("complex", lambda x: {"Y": x, "Z": tf.cast(x, tf.complex64)}, spec("X", [None, 3]))

    def sums(values, counts):
        return {"Y": tf.reduce_sum(tf.RaggedTensor.from_row_lengths(values, counts), 1)[:, None]}

    save("ragged", sums, spec("X", [None]), spec("COUNTS", [None], tf.int32))

    def parse(serialized):
        return {"Y": tf.io.parse_example(serialized, {"x": tf.io.FixedLenFeature([2], tf.float32)})["x"]}

    feature = {"x": {"float_list": {"value": [1, 2]}}}
    example = np.array([tf.train.Example(features={"feature": feature}).SerializeToString()], object)
    save("examples", parse, spec("E", [None], tf.string), E=example)

    rows = spec("X", [None, 3])
    find = tf.function(lambda x: tf.where(x != 0), autograph=False)
    save("detector", lambda x: {"Y": find(x), "SAME": -x}, rows)
    branch = lambda x: {"Y": tf.cond(tf.size(x) > 0, lambda: find(x), lambda: tf.zeros([1, 2], tf.int64))}  # noqa: E731
    save("detector_in_branch", branch, rows)
    indices = lambda x: tf.data.Dataset.from_tensors(x).map(find).get_single_element()  # noqa: E731
    save("detector_in_dataset", lambda x: {"Y": indices(x)}, rows)
    save("similarity", lambda x: {"Y": tf.matmul(x, x, transpose_b=True)}, rows)

    total = tf.Variable([[0.0]])
    save("summing", lambda x: {"Y": total.assign_add(x).read_value()}, spec("X", [1, 1]), tracks=[total])

    def sum_in_dataset(x):
        rows = tf.data.Dataset.from_tensors(x)
        return {"Y": rows.reduce(0.0, lambda _, row: total.assign_add(row)[0, 0])[None, None]}

    save("summing_in_dataset", sum_in_dataset, spec("X", [1, 1]), tracks=[total])

    def swap(x):
        before = total.read_value()
        total.assign(x)
        return before

    def previous(x, start):
        return {"Y": tf.where(start[0] == 1, 0.0, swap(x))}

    save("previous", previous, spec("X", [1, 1]), spec("START", [1], tf.int32), tracks=[total])

    def implicit(x, state, start):
        return dict.fromkeys(("Y", "NEXT"), x + tf.where(start == 1, 0.0, state))

    save("implicit", implicit, spec("X", [None, 1]), spec("STATE", [None, 1]), spec("START", [None, 1], tf.int32))

    Path("words.txt").write_text("cat\ndog\n")
    table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer("words.txt", tf.string, -2, tf.int64, -1), -1)
    words = np.array([b"dog", b"bird", b"cat"], object)
    save("table", lambda s: {"Y": table[s]}, spec("S", [None], tf.string), tracks=[table], S=words)


def tensorflow_1():
    with tf.Graph().as_default():
        words = v1.placeholder(tf.string, [None, 1], "words")
        table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer("words.txt", tf.string, -2, tf.int64, -1), 2)
        with tf.device("/device:GPU:3"):
            weights = v1.get_variable("weights", [3], use_resource=False)
        scores = tf.gather(weights, table.lookup(words), name="scores")
        signatures = {
            "serving_default": v1.saved_model.predict_signature_def({"W": words}, {"Y": scores, "ECHO": words}),
            "negated": v1.saved_model.predict_signature_def({"W": words}, {"Y": -scores}),
        }
        assets = v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS)
        init = v1.tables_initializer()
        with v1.Session(config=v1.ConfigProto(allow_soft_placement=True)) as session:
            session.run([v1.global_variables_initializer(), init])
            builder = v1.saved_model.Builder("version_1")
            builder.add_meta_graph_and_variables(session, ["serve"], signatures, assets, main_op=init)
            builder.add_meta_graph(["serve", "gpu"], {"only": signatures["negated"]})
            builder.save()
            sent = np.array([[b"dog"], [b"bird"], [b"cat"]], object)
            CASES["version_1"] = {"W": sent}, {"Y": session.run(scores, {words: sent}), "ECHO": sent}


def graph_defs():
    with graph_def("frozen.pb") as graph:
        x = v1.placeholder(tf.float32, [None, 3], "x")
        v1.placeholder(tf.float32, [None], "labels")  # left over from training
        with tf.device("/device:GPU:1"):
            scaled = x * v1.placeholder_with_default(2.0, [], "scale")
        tf.split(scaled, [1, 2], 1, name="parts")
        y = tf.nn.softmax(scaled, name="y")
        with v1.Session(config=v1.ConfigProto(allow_soft_placement=True)) as session:
            CASES["frozen.pb"] = {"x": ROWS}, {"y": session.run(y, {x: ROWS})}
        Path("frozen.pbtxt").write_text(str(graph.as_graph_def()))
    with graph_def("one_row.pb"):
        tf.negative(v1.placeholder(tf.float32, [1, 3], "X"), "Y")
    with graph_def("detector.pb"):
        tf.identity(tf.where(tf.not_equal(v1.placeholder(tf.float32, [None, 3], "X"), 0)), "Y")
    with graph_def("summing.pb"):
        total = v1.get_variable("total", initializer=[[0.0]], use_resource=False)
        tf.identity(v1.assign_add(total, v1.placeholder(tf.float32, [1, 1], "X")), "Y")
        v1.global_variables_initializer()
    with graph_def("switched.pb"):  # as TensorFlow 1 wrote a `cond`, on a placeholder without a shape
        x, is_training = v1.placeholder(tf.float32, None, "X"), v1.placeholder(tf.bool, None, "phase_train")
        if_false, if_true = tf.raw_ops.Switch(data=x, pred=is_training)
        tf.raw_ops.Merge(inputs=[if_false * 2, -if_true], name="Y")
    Path("custom.pbtxt").write_text('node { name: "Y" op: "Frobnicate" }')


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for build in (keras_models, functions, tensorflow_1, graph_defs):
        build()
    os.remove("words.txt")  # only the models' own copies remain
    Path("cases.pickle").write_bytes(pickle.dumps(CASES))

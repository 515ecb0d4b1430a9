"""Print how close in meaning each sentence is to the first."""

import argparse

import numpy as np
import tritonclient.http


def embed(url: str, sentences: list[str]) -> np.ndarray:
    text = tritonclient.http.InferInput("TEXT", [len(sentences), 1], "BYTES")
    text.set_data_from_numpy(np.array([[sentence.encode()] for sentence in sentences], dtype=object))
    with tritonclient.http.InferenceServerClient(url) as client:
        return client.infer("embed", [text]).as_numpy("EMBEDDING")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="+", help="up to 32")
    parser.add_argument("--url", default="localhost:8000", metavar="HOST:PORT")
    arguments = parser.parse_args()
    embeddings = embed(arguments.url, arguments.sentences)
    for similarity, sentence in zip(embeddings @ embeddings[0], arguments.sentences, strict=True):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()

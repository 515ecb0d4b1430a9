"""Translate English text, through NVIDIA's tritonclient."""

import argparse
import sys
from contextlib import closing

import numpy as np
import tritonclient.http
from tritonclient.utils import InferenceServerException

LANGUAGES = ("German", "French", "Romanian")


def translate(text: str, language: str, url: str) -> str:
    prompt = tritonclient.http.InferInput("text_input", [1], "BYTES")
    # T5 learns its task from the start of the prompt.
    prompt.set_data_from_numpy(np.array([f"translate English to {language}: {text}".encode()], dtype=object))
    with closing(tritonclient.http.InferenceServerClient(url)) as client:
        return client.infer("translate", [prompt]).as_numpy("text_output")[0].decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--to", choices=LANGUAGES, default="German", help="default: %(default)s")
    parser.add_argument("--url", metavar="HOST:PORT", default="127.0.0.1:8000", help="default: %(default)s")
    arguments = parser.parse_args()
    try:
        print(translate(arguments.text, arguments.to, arguments.url))
    except (InferenceServerException, OSError) as error:
        sys.exit(f"The request to {arguments.url} failed: {error}")


if __name__ == "__main__":
    main()

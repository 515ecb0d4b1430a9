"""Answers a spoken or written question from a file of notes, with four models on one server."""

import argparse
from pathlib import Path

import numpy as np
from openai import OpenAI

CANDIDATES = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    question = parser.add_mutually_exclusive_group(required=True)
    question.add_argument("--audio", type=Path, help="a recording of the question")
    question.add_argument("--text", help="the question")
    parser.add_argument("--notes", type=Path, default=Path(__file__).with_name("notes.txt"), help="one on each line")
    parser.add_argument("--url", default="localhost:8000", help="the server's HOST:PORT")
    arguments = parser.parse_args()
    notes = [line for line in arguments.notes.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    if not notes:
        parser.error(f"{arguments.notes} is empty; write one note on each line")

    with OpenAI(base_url=f"http://{arguments.url}/v1", api_key="unused") as client:
        text = transcribe(client, arguments.audio) if arguments.audio else arguments.text
        print("Question:", text)
        note = rerank(client, text, retrieve(client, text, notes))
        print("Source:  ", note)
        print("Answer:  ", answer(client, text, note))


def transcribe(client: OpenAI, recording: Path) -> str:
    return client.audio.transcriptions.create(model="whisper-tiny", file=recording, language="en").text


def retrieve(client: OpenAI, question: str, notes: list[str]) -> list[str]:
    """Returns the notes whose embeddings are closest to the question's. This model's have length 1."""
    reply = client.embeddings.create(model="all-MiniLM-L6-v2", input=[question, *notes])
    vectors = np.array([each.embedding for each in reply.data])
    return [notes[index] for index in np.argsort(vectors[1:] @ -vectors[0])[:CANDIDATES]]


def rerank(client: OpenAI, question: str, notes: list[str]) -> str:
    """Returns the note that answers the question best. OpenAI's client has no method for this route."""
    body = {"model": "ms-marco-MiniLM-L6-v2", "query": question, "documents": notes, "top_n": 1}
    return notes[client.post("/rerank", body=body, cast_to=object)["results"][0]["index"]]


def answer(client: OpenAI, question: str, note: str) -> str:
    messages = [{"role": "user", "content": f"{note}\n\nAnswer in one sentence: {question}"}]
    reply = client.chat.completions.create(
        model="SmolLM2-135M-Instruct", messages=messages, temperature=0, max_tokens=60
    )
    return reply.choices[0].message.content


if __name__ == "__main__":
    main()

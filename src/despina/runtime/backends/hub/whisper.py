"""Runs Whisper on one window of 30 seconds from each of several recordings."""

import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE, _combine_tokens_into_words

from despina.backend import BackendError
from despina.core.errors import invalid, quote
from despina.core.log import logger
from despina.runtime.backends.hub.instance import Instance
from despina.runtime.backends.hub.spectrogram import Spectrogram
from despina.runtime.backends.llm.hf_overrides import apply_hf_overrides
from despina.runtime.backends.llm.hub import locate_model

_FRAMES_PER_TIMESTAMP = 2
_LEAST_ALIGNED_FRAMES = 16  # for the median filter of the words' alignment
_PROMPT_CHARACTERS = 8192  # far more than its tokens can hold
_OPTIONS = ("tokenizer", "tokenizer_revision", "override_generation_config", "max_num_seqs", "max_audio_seconds")
_WHISPERS_CODES = {"jv": "jw", "nb": "no", "fil": "tl"}  # by the ISO codes that locales have
# In a generation config. They need a recording's earlier windows, several tries or several rows.
_UNSUPPORTED = {
    **dict.fromkeys(("condition_on_prev_tokens", "compression_ratio_threshold", "logprob_threshold")),
    "no_speech_threshold": None,
    "num_beams": 1,
    "num_return_sequences": 1,
}


@dataclass(frozen=True)
class Decoding:
    """The options that the recordings of one batch have in common."""

    task: str  # "transcribe" or "translate"
    timestamps: str  # "", "segment" or "word"
    prompt: tuple[int, ...]


@dataclass(eq=False)
class Recording:
    """One request's audio and options, and how far it has been transcribed."""

    spectrogram: Spectrogram
    decoding: Decoding
    language: str | None  # its code; None until it is detected
    temperature: float
    is_cancelled: Callable[[], bool]
    seek: int = 0  # the frame at which the next window starts
    segment_count: int = 0


@dataclass
class Transcript:
    """A stretch of text, with its segments and words in the form of OpenAI's API."""

    text: str = ""
    segments: list[dict[str, Any]] = field(default_factory=list)
    words: list[dict[str, Any]] = field(default_factory=list)

    def extend(self, other: "Transcript") -> None:
        self.text += other.text
        self.segments += other.segments
        self.words += other.words


class Whisper:
    """A loaded checkpoint. It goes through a recording as transformers' `generate` does, but a window at each call."""

    def __init__(self, instance: Instance) -> None:
        options = instance.options
        instance.check_options(_OPTIONS)
        transformers.logging.disable_progress_bar()
        source = tokenizer_source = locate_model(options.model, options, instance.folder, with_weights=True)
        if options.tokenizer or options.tokenizer_revision:
            tokenizer_source = locate_model(options.tokenizer or options.model, options, instance.folder, False)
        try:
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            if config.model_type != "whisper":
                raise ValueError(f"its model_type is {quote(config.model_type)}, and only 'whisper' is supported")
            if options.hf_overrides:
                config = apply_hf_overrides(config, source, options.hf_overrides)
            kind = transformers.WhisperForConditionalGeneration
            self._model = kind.from_pretrained(source, config=config, dtype=instance.dtype).to(instance.device).eval()
            self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(source)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_source, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise BackendError(f"transformers cannot load {quote(options.model)} to transcribe: {error}") from None
        # Neither applies to Whisper, but each would put a false warning in the log.
        self._tokenizer.clean_up_tokenization_spaces, self._tokenizer.model_max_length = False, sys.maxsize
        self._generation = generation = self._model.generation_config
        generation.update(allow_custom_entries=True, **options.override_generation_config or {})
        if not hasattr(generation, "no_timestamps_token_id"):
            fix = "copy that file from the openai/whisper model that it was tuned from"
            raise BackendError(f"{source}/generation_config.json is missing or has no no_timestamps_token_id; {fix}")
        if len(self._tokenizer) <= generation.no_timestamps_token_id:
            raise BackendError(f"{tokenizer_source} has no tokenizer; save it there too, or name one with `tokenizer`")
        for name, neutral in _UNSUPPORTED.items():
            if getattr(generation, name, None) not in (None, False, neutral):
                logger.warning("%s: %s in its generation config has no effect here", options.model, name)
            setattr(generation, name, neutral)
        self._first_timestamp: int = generation.no_timestamps_token_id + 1
        self._frame_seconds: float = self.extractor.hop_length / self.extractor.sampling_rate
        self._is_multilingual = getattr(generation, "is_multilingual", True) and hasattr(generation, "lang_to_id")
        ids = generation.lang_to_id if self._is_multilingual else {}
        self._languages: dict[int, str] = {token: name.strip("<|>") for name, token in ids.items()}
        # A checkpoint that was tuned for one language says so in either of two ways.
        forced = dict(getattr(generation, "forced_decoder_ids", None) or ()).get(1, -1)
        self._default_language = getattr(generation, "language", None) or self._languages.get(forced)

    def read_language(self, given: str) -> str | None:
        """Returns the code for a language's code, name or locale, or None if it is to be detected."""
        written = (given or self._default_language or "").strip("<|> ").lower()
        code: str = TO_LANGUAGE_CODE.get(written) or written.replace("_", "-").partition("-")[0]
        code = _WHISPERS_CODES.get(code, code)
        if not self._is_multilingual:
            if code not in ("", "en"):
                raise invalid(f"this model knows only English, got the language {quote(given)}; use a multilingual one")
            return "en"
        if written and code not in self._languages.values():
            fix = f"leave it out to have it detected, or give one of {' '.join(sorted(self._languages.values()))}"
            raise invalid(f"the language {quote(given)} is not one of this model's; {fix}")
        return code or None

    def read_decoding(self, task: str, timestamps: str, prompt: str) -> Decoding:
        """Checks a request's options. Of a long prompt it keeps the end, as OpenAI's API does."""
        if task not in ("transcribe", "translate"):
            raise invalid(f"'task' must be 'transcribe' or 'translate', got {quote(task)}")
        if task == "translate" and not self._is_multilingual:
            raise invalid("this model knows only English, and cannot translate; use a multilingual one")
        if timestamps not in ("", "segment", "word"):
            raise invalid(f"'timestamps' must be 'segment' or 'word', got {quote(timestamps)}")
        if timestamps == "word" and not getattr(self._generation, "alignment_heads", None):
            raise invalid("this model gives no timestamps for words: its generation config has no alignment_heads")
        if not prompt.strip():
            return Decoding(task, timestamps, ())
        try:
            first, *tokens = self._tokenizer.get_prompt_ids(prompt[-_PROMPT_CHARACTERS:]).tolist()
        except ValueError:
            raise invalid("the prompt holds a special token, such as <|endoftext|>; leave it out") from None
        return Decoding(task, timestamps, (first, *tokens[1 - self._model.config.max_target_positions // 2 :]))

    def is_timed(self, recording: Recording) -> bool:
        """Returns whether a recording is decoded with timestamps. A long one needs them to find its next window."""
        return bool(recording.decoding.timestamps) or recording.spectrogram.frames > self.extractor.nb_max_frames

    def language_name(self, recording: Recording) -> str:
        return str(LANGUAGES.get(recording.language, recording.language))

    def transcribe_window(self, batch: Sequence[Recording]) -> list[Transcript]:
        """Transcribes each recording's next window, and moves it on. They agree in `decoding` and `is_timed`."""
        model, decoding = self._model, batch[0].decoding
        windows = torch.stack([each.spectrogram.window(each.seek) for each in batch]).to(model.device, model.dtype)
        encoded = BaseModelOutput(model.get_encoder()(windows).last_hidden_state)
        no_speech = [0.0] * len(batch)
        if decoding.timestamps or not all(each.language for each in batch):
            no_speech = self._listen(batch, encoded)
        sampler = _Sampler(batch, self._generation.eos_token_id, keeps_logprobs=bool(decoding.timestamps))
        arguments: dict[str, Any] = {}
        if self._is_multilingual:
            arguments |= {"task": decoding.task, "language": [f"<|{each.language}|>" for each in batch]}
        if decoding.prompt:
            arguments["prompt_ids"] = torch.tensor(decoding.prompt, device=model.device)
        attention = model.config._attn_implementation
        try:
            found = model.generate(
                encoder_outputs=encoded,
                attention_mask=torch.stack([self._mask(each) for each in batch]).to(model.device),
                logits_processor=[sampler.choose],
                stopping_criteria=[sampler.observe],
                return_timestamps=self.is_timed(batch[0]),
                return_token_timestamps=decoding.timestamps == "word",
                return_segments=True,
                force_unique_generate_call=True,
                **arguments,
            )["segments"]
        finally:
            model.config._attn_implementation = attention  # timing words switches to a slower one for good
        results = [self._describe(*row) for row in zip(batch, found, sampler.mean_logprobs(), no_speech, strict=True)]
        for recording, segments, transcript in zip(batch, found, results, strict=True):
            recording.seek += self._frames_done(recording, segments[-1]["tokens"].tolist())
            recording.segment_count += len(transcript.segments)
        return results

    def _listen(self, batch: Sequence[Recording], encoded: Any) -> list[float]:
        """Sets the languages that are not known yet, and returns how likely it is that each window has no speech."""
        start = torch.full((len(batch), 1), self._generation.decoder_start_token_id, device=self._model.device)
        logits = self._model(encoder_outputs=encoded, decoder_input_ids=start, use_cache=False).logits[:, 0].float()
        tokens = list(self._languages)
        for recording, row in zip(batch, logits, strict=True):
            recording.language = recording.language or self._languages[tokens[int(row[tokens].argmax())]]
        probabilities: list[float] = logits.softmax(-1)[:, self._generation.no_timestamps_token_id - 1].tolist()
        return probabilities

    def _mask(self, recording: Recording) -> torch.Tensor:
        """Returns which frames of the next window are audio, and not padding."""
        frames = -(-recording.spectrogram.samples // self.extractor.hop_length)
        left = min(frames, recording.spectrogram.frames) - recording.seek
        return (torch.arange(self.extractor.nb_max_frames) < max(left, _LEAST_ALIGNED_FRAMES)).long()

    def _frames_done(self, recording: Recording, tokens: list[int]) -> int:
        """Returns how much of a window is transcribed. Two timestamps at its end say that the rest was cut off."""
        last = [token - self._first_timestamp for token in tokens[-2:]]
        is_cut_off = len(last) == 2 and last[0] > 0 and last[1] >= 0
        return last[0] * _FRAMES_PER_TIMESTAMP if is_cut_off else int(self.extractor.nb_max_frames)

    def _describe(self, recording: Recording, found: list[Any], logprob: float, no_speech: float) -> Transcript:
        """Returns the transcript of the segments that `generate` has found in a window."""
        transcript, seek = Transcript(), recording.seek
        offset = seek * self._frame_seconds
        frames = min(recording.spectrogram.frames - seek, self.extractor.nb_max_frames)
        tokens = [segment["tokens"].tolist() for segment in found]
        texts = [self._tokenizer.decode(each, skip_special_tokens=True) for each in tokens]
        transcript.text = "".join(texts)
        written = transcript.text.strip().encode()
        for segment, its_tokens, text in zip(found, tokens, texts, strict=True):
            if not (recording.decoding.timestamps and text.strip()):
                continue
            is_open = its_tokens[-1] < self._first_timestamp  # then its end is a guess
            end = min(float(segment["end"]), frames * self._frame_seconds) if is_open else float(segment["end"])
            transcript.segments.append(
                {
                    "id": recording.segment_count + len(transcript.segments),
                    "seek": seek,
                    "start": round(offset + float(segment["start"]), 2),
                    "end": round(offset + end, 2),
                    "text": text,
                    "tokens": its_tokens,
                    "temperature": recording.temperature,
                    "avg_logprob": logprob,
                    "compression_ratio": len(written) / len(zlib.compress(written)),
                    "no_speech_prob": no_speech,
                }
            )
        if recording.decoding.timestamps == "word":
            ends = [offset + each for segment in found for each in segment["token_timestamps"].tolist()]
            transcript.words = self._words(recording, [token for each in tokens for token in each], [offset, *ends])
        return transcript

    def _words(self, recording: Recording, tokens: list[int], times: list[float]) -> list[dict[str, Any]]:
        """Joins tokens to words. Token number `n` lasts from `times[n]` to `times[n + 1]`."""
        spoken = [index for index, token in enumerate(tokens) if token < self._tokenizer.eos_token_id]
        language = "english" if recording.decoding.task == "translate" else self.language_name(recording)
        words, _, groups = _combine_tokens_into_words(self._tokenizer, [tokens[each] for each in spoken], language)
        spans = [(times[spoken[group[0]]], times[spoken[group[-1]] + 1]) for group in groups]
        return [
            {"word": word.strip(), "start": round(start, 2), "end": round(end, 2)}
            for word, (start, end) in zip(words, spans, strict=True)
        ]


class _Sampler:
    """Hooks of a greedy `generate` that give each row its own temperature, log-probability and cancellation."""

    def __init__(self, batch: Sequence[Recording], end_token: int, keeps_logprobs: bool) -> None:
        self._batch, self._end_token, self._keeps_logprobs = batch, end_token, keeps_logprobs
        self._scores = torch.empty(0)
        self._logprobs: list[list[float]] = [[] for _ in batch]
        self._has_ended = [False] * len(batch)

    def choose(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Adds Gumbel noise to the rows that have a temperature, so that the highest score is a sample."""
        self._scores = scores
        if not any(each.temperature for each in self._batch):
            return scores
        temperatures = scores.new_tensor([[each.temperature] for each in self._batch])
        return scores - temperatures * torch.empty_like(scores).exponential_().clamp_(min=1e-30).log_()

    def observe(self, tokens: torch.Tensor, scores: object, **others: object) -> torch.Tensor:
        """Notes each row's new token, and returns which rows are cancelled."""
        if self._keeps_logprobs:
            logprobs = self._scores.log_softmax(-1).gather(1, tokens[:, -1:])[:, 0].tolist()
            for row, token in enumerate(tokens[:, -1].tolist()):
                if not self._has_ended[row]:
                    self._logprobs[row].append(logprobs[row])
                    self._has_ended[row] = token == self._end_token
        return torch.tensor([each.is_cancelled() for each in self._batch], device=tokens.device)

    def mean_logprobs(self) -> list[float]:
        return [sum(row) / max(len(row), 1) for row in self._logprobs]

"""Pairs of a `preprocess` and a `predictStep` that leave a task to transformers' own pipeline."""

import io
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from spark_dl_ml._data.preprocessing import Cells, Preprocessor, decode_each, only_column
from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import DataError

# FFmpeg's other formats include playlists, which name further files and URLs to read.
_FORMATS = "wav,w64,aiff,caf,flac,mp3,ogg,aac,mp4,matroska,amr"
_MOST_HOURS, _LEAST_SECONDS = 4, 0.025
_WINDOW_SECONDS = 30
_OVERLAP_TOKENS = 128


@dataclass(frozen=True)
class Entities(Preprocessor):
    """Hands texts of any length to its `find`, the `predictStep` for a token classifier.

    >>> tagger.setParams(preprocess=Entities(tokenizer), predictStep=Entities(tokenizer).find)
    """

    __module__ = "spark_dl_ml.preprocess"

    threadSafe = True

    tokenizer: Any

    def __call__(self, columns: Cells) -> np.ndarray:
        return np.array(only_column(columns, self), object)

    def find(self, model: Any, texts: list[str]) -> list[list[dict[str, Any]]]:
        """Give each text's whole entities. A long text is read in windows that overlap."""
        stride = min(_OVERLAP_TOKENS, self.tokenizer.model_max_length // 4)
        tag = _pipeline("token-classification", model, tokenizer=self.tokenizer)
        found = tag(texts, aggregation_strategy="first", stride=stride, batch_size=len(texts))
        # Each of the tokens that one character is split into can make an entity of it.
        return [
            [_entity(text, **each) for each in {e["start"]: e for e in entities}.values()]
            for text, entities in zip(texts, found, strict=True)
        ]


def _entity(text: str, entity_group: str, start: int, end: int, score: Any, **_: Any) -> Any:
    place = {"text": text[start:end], "start": int(start), "end": int(end)}
    return {"label": entity_group, **place, "score": float(score)}


@dataclass(frozen=True)
class Speech(Preprocessor):
    """Decodes audio files for its `transcribe`, the `predictStep` for a speech recognizer.

    `processor` is the model's `AutoProcessor`. Channels are averaged, and resampled to its rate.

    >>> speech = Speech(processor)
    >>> model.setParams(preprocess=speech, predictStep=speech.transcribe, outputSchema="string")
    """

    __module__ = "spark_dl_ml.preprocess"

    threadSafe = rowWise = True

    processor: Any

    def __call__(self, columns: Cells) -> np.ndarray:
        require("av", "Decoding audio")
        files = only_column(columns, self)
        return np.array(list(decode_each(self._samples, files, "An audio file")), object)

    def transcribe(self, model: Any, sounds: list[bytes]) -> list[str]:
        """Give each sound's text. One of more than 30 seconds is read in windows."""
        parts = {name: getattr(self.processor, name) for name in ("tokenizer", "feature_extractor")}
        listen = _pipeline("automatic-speech-recognition", model, **parts)
        samples = [np.frombuffer(each, np.float32).copy() for each in sounds]
        short = {i: s for i, s in enumerate(samples) if len(s) <= _WINDOW_SECONDS * self._rate}
        # Whisper pads every sound to its window. To the others, padding would be audible.
        is_whisper = model.config.model_type == "whisper"
        heard = (
            listen([*short.values()], batch_size=len(short) if is_whisper else 1) if short else []
        )
        done = dict(zip(short, heard, strict=True))
        long = {"return_timestamps": True} if is_whisper else {"chunk_length_s": _WINDOW_SECONDS}
        return [(done.get(i) or listen(each, **long))["text"] for i, each in enumerate(samples)]

    @property
    def _rate(self) -> int:
        return self.processor.feature_extractor.sampling_rate

    def _samples(self, file: Any) -> bytes:
        """Return float32 as bytes, in which form sounds of any lengths make one batch."""
        import av

        if not isinstance(file, bytes | bytearray):
            raise DataError(f"Audio is the bytes of a file, not {type(file).__name__}.")
        resampler, parts, seconds = av.AudioResampler("fltp", rate=self._rate), [], 0.0
        with av.open(io.BytesIO(file), "r", options={"format_whitelist": _FORMATS}) as container:
            if not container.streams.audio:
                raise ValueError("It has no sound.")
            for frame in chain(container.decode(audio=0), [None]):  # None flushes the resampler.
                parts += [each.to_ndarray().mean(0) for each in resampler.resample(frame)]
                seconds += frame.samples / frame.rate if frame else 0
                if seconds > _MOST_HOURS * 3600:
                    raise ValueError(f"It is longer than the limit of {_MOST_HOURS} hours.")
        if seconds < _LEAST_SECONDS or not all(np.isfinite(each).all() for each in parts):
            raise ValueError("It is empty, or has samples that are no numbers.")
        return np.concatenate(parts).tobytes()


def _pipeline(task: Any, model: Any, **parts: Any) -> Any:
    from transformers import pipeline

    return pipeline(task, model=model, device=model.device, **parts)

"""Putting multiple-choice questions to a chat model, behind an endpoint or on this machine."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from rlhf_nb.errors import InputError
from rlhf_nb.files import read_json, replacing
from rlhf_nb.models import LanguageModel, Loading
from rlhf_nb.runs.storage.folder import fingerprint

Answer = list[float] | None  # a probability for each option; None if it was refused or unreadable


class Chat:
    """Asks each question once. Its answer, and no text, is then kept in the folder `cache`."""

    def __init__(self, name: str, identity: object, cache: Path, at_once: int = 1) -> None:
        self.name, self._identity, self._cache, self._at_once = name, identity, cache, at_once

    def __call__(self, questions: Sequence[str], options: Sequence[str]) -> list[Answer]:
        distinct, pool = list(dict.fromkeys(questions)), ThreadPoolExecutor(self._at_once)
        try:
            answers = pool.map(lambda question: self._cached(question, options), distinct)
            found = dict(zip(distinct, answers, strict=True))
        finally:  # after a failure, the questions that are still waiting are not asked
            pool.shutdown(cancel_futures=True)
        return [found[question] for question in questions]

    def _cached(self, question: str, options: Sequence[str]) -> Answer:
        key = json.dumps([self._identity, question, list(options)])
        path = self._cache / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        with suppress(InputError, KeyError):  # damaged, or not there yet
            return list(read_json(path)["answer"])
        if answer := self._ask(question, options):
            with replacing(path) as draft:
                draft.write_text(json.dumps({"answer": answer}), encoding="utf-8")
        return answer

    def _ask(self, question: str, options: Sequence[str]) -> Answer:
        raise NotImplementedError


class LocalChat(Chat):
    """It reads off the options' probabilities, so even a small model always answers."""

    def __init__(self, name: str, cache: Path) -> None:
        self._model = LanguageModel.load(name, Loading(max_length=4096))
        content = Path(name).is_dir() and fingerprint(Path(name))
        super().__init__(self._model.source, [name, content, str(self._model.dtype)], cache)

    @torch.no_grad()
    def _ask(self, question: str, options: Sequence[str]) -> Answer:
        samples = self._model.encode([{"prompt": question, "reply": each} for each in options])
        logprobs = zip(self._model.logprobs(samples), samples, strict=True)
        without_end = [row[: len(sample.reply_ids) - 1].sum() for row, sample in logprobs]
        return list(torch.stack(without_end).softmax(dim=0).tolist())


class EndpointChat(Chat):
    """Any OpenAI-compatible server. The client retries what may pass: time-outs, 429 and 5xx."""

    def __init__(
        self,
        name: str,
        cache: Path,
        *,
        url: str,
        key_variable: str,
        concurrency: int,
        retries: int,
        timeout: float,
        request: dict[str, object],
    ) -> None:
        import openai

        super().__init__(name, [url, name, request], cache, concurrency)
        self._variable, self._retries, self._request = key_variable, retries, request
        key = os.environ.get(key_variable, "").strip() or "no-key"  # a local server needs none
        self._client = openai.OpenAI(
            base_url=url, api_key=key, max_retries=retries, timeout=timeout
        )

    def _ask(self, question: str, options: Sequence[str]) -> Answer:
        messages = [{"role": "user", "content": question}]
        for _ in range(1 + min(self._retries, 1)):
            text = self._say(messages)
            if choice := read_choice(text, options):
                return [float(option == choice) for option in options]
            reminder = f"Answer with only one of these: {', '.join(options)}."
            messages += [
                {"role": "assistant", "content": text},
                {"role": "user", "content": reminder},
            ]
        return None

    def _say(self, messages: list[dict[str, str]]) -> str:
        import openai

        try:
            response = self._client.chat.completions.create(
                model=self.name, messages=messages, extra_body=self._request
            )
            return str(response.choices[0].message.content or "")
        except (AttributeError, IndexError, TypeError, ValueError):  # it is no chat completion
            return ""
        except openai.APIError as error:
            if error.code in ("content_filter", "invalid_prompt", "context_length_exceeded"):
                return ""  # a refusal of this one question
            cause = str(error).replace(self._client.api_key, "<key>")[:300]
            raise InputError(
                f"The judge {self.name} gave no answer ({type(error).__name__}: {cause}). Check "
                f"its url and model, and the key in ${self._variable}. Its answers so far are kept."
            ) from None


def read_choice(text: str, options: Sequence[str]) -> str | None:
    """The option that stands alone on the last line, or else the first. Prose is not guessed at."""
    lines = text.rpartition("</think>")[2].strip().splitlines() or [""]
    words = r"(?:(?:final|the|better|answer|reply|score|rating|verdict|is)\W+)*"
    pattern = rf"[^\w-]*{words}({'|'.join(options)})(?: ?/ ?{options[-1]}| is better)?\W*"
    found = (re.fullmatch(pattern, line, re.I) for line in (lines[-1], lines[0]))
    return next((match[1].upper() for match in found if match), None)

"""Real packages written for ONNX Runtime, run unchanged on both engines."""

import json
import shutil
import sys
from importlib.metadata import distribution

import numpy as np
import pytest
import tilery
from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession, SessionOptions
from piper_tts import PiperVoice, SynthesisConfig
from samples import assert_close, run_command

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@pytest.fixture
def on_both_engines(tmp_path):
    """Runs a script that leaves its answer in `result`, and gives Tilery's and ONNX Runtime's."""

    def run(source, *arguments):
        script = tmp_path / "client.py"
        report = "print(json.dumps([sys.modules['onnxruntime'].InferenceSession.__module__.split('.')[0], result]))"
        script.write_text(f"import json, sys\n{source}\n{report}")
        launchers = ([sys.executable, "-m", "tilery.onnxruntime"], [sys.executable])
        engines, results = zip(*(json.loads(run_command([*x, script, *arguments])) for x in launchers), strict=True)
        assert engines == ("tilery", "onnxruntime")
        return results

    return run


def test_magika_names_file_types(on_both_engines):
    actual, expected = on_both_engines("""
from magika import Magika
samples = [open(json.__file__, "rb").read(), b"<html><head><title>Rows</title></head><body><p>Hi</p></body></html>"]
found = list(map(Magika().identify_bytes, samples))
result = [x.output.label for x in found], [x.score for x in found]
""")
    assert actual[0] == expected[0] == ["python", "html"]
    assert actual[1] == pytest.approx(expected[1], abs=1e-4)


def test_fastembed_embeds_sentences(on_both_engines, tmp_path):
    for file in (
        "onnx/model.onnx",
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
    ):
        shutil.copy(hf_hub_download(MINILM, file), tmp_path)
    source = """
from fastembed import TextEmbedding
model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=sys.argv[1])
result = [vector.tolist() for vector in model.embed(["Tiles on a roof.", "A longer sentence about compilers."])]
"""
    assert_close(*map(np.array, on_both_engines(source, tmp_path)), tolerance=1e-4)


def test_piper_synthesizes_speech(on_both_engines):
    paths = [hf_hub_download("rhasspy/piper-voices", VOICE + suffix) for suffix in ("", ".json")]
    source = """
from piper_tts import PiperVoice, SynthesisConfig
without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
(sentence,) = PiperVoice.load(*sys.argv[1:]).synthesize("Hello from a compiler.", without_noise)
result = sentence.audio_float_array.tolist()
"""
    assert_close(*map(np.array, on_both_engines(source, *paths)), tolerance=1e-3)


def test_silero_vad_does_not_drift_when_fed_its_own_state():
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", VOICE + suffix) for suffix in ("", ".json")))
    (sentence,) = voice.synthesize("Is anybody speaking?", SynthesisConfig(noise_scale=0, noise_w_scale=0))
    path, options = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"), SessionOptions()
    options.intra_op_num_threads = 1
    sessions, numbers = [tilery.InferenceSession(path), InferenceSession(path, options)], np.random.default_rng(0)
    for rate, frame in ((16000, 512), (8000, 256)):
        recorded = sentence.audio_float_array
        speech = np.interp(np.arange(0, len(recorded), sentence.sample_rate / rate), range(len(recorded)), recorded)
        parts = [(speech * x, np.zeros(int(5 * rate * x)), numbers.normal(0, x / 50, rate)) for x in numbers.random(99)]
        audio = np.concatenate([part for three in parts for part in three], dtype=np.float32)
        windows = np.lib.stride_tricks.sliding_window_view(audio, frame + frame // 8)[::frame][:10_000]
        probabilities = np.zeros((2, 10_000))
        for session, row in zip(sessions, probabilities, strict=True):
            state = np.zeros((2, 1, 128), np.float32)
            for index, window in enumerate(windows):
                probability, state = session.run(None, {"input": window[None], "state": state, "sr": np.array(rate)})
                row[index] = probability.item()
        assert len(windows) == 10_000 and 0.1 < np.mean(probabilities[1] > 0.5) < 0.9
        np.testing.assert_allclose(*probabilities, rtol=0, atol=1e-3)

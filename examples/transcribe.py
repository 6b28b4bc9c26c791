"""Transcribes speech with Whisper. Needs the transformers extra.

AUDIO names a WAV file of up to 30 seconds, with one channel of 16 bits at 16 kHz. The default is a
sentence from the synthesiser Piper, in its voice of the public-domain LJ Speech data.
"""

import os
import wave
from pathlib import Path

import numpy as np
from transformers import AutoProcessor

import embrax as ex

NAME = os.environ.get("MODEL", "openai/whisper-tiny")
with wave.open(os.environ.get("AUDIO", str(Path(__file__).with_name("speech.wav")))) as file:
    assert file.getparams()[:3] == (1, 2, 16000), "Convert it: ffmpeg -i in -ac 1 -ar 16000 out.wav"
    assert file.getnframes() <= 30 * 16000, "Cut it into pieces of 30 seconds."
    samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15

processor, model = AutoProcessor.from_pretrained(NAME), ex.models.from_pretrained(NAME)
features = processor(samples, sampling_rate=16000, return_tensors="np")["input_features"]
tokens = model.generate(features, 200)  # It detects the language, unless you pass language="en".
text = processor.decode(tokens[0].tolist(), skip_special_tokens=True)
print(text)

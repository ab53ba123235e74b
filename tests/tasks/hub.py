"""Names on the Hugging Face Hub, tiny models in folders, and files to give them."""

import io
import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.language_models import BERT, TEXTS

MINILM, E5 = BERT, "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER, WHISPER = "dslim/bert-base-NER", "openai/whisper-tiny"
RESNET, DINO = "microsoft/resnet-50", "facebook/dinov2-small"

MIXED = [*TEXTS, "", "  Two  spaces.\n", " ".join(TEXTS) * 20]
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def saved(folder, *parts):
    for each in parts:
        each.save_pretrained(folder)
    return str(folder)


def tiny_bert(folder, kind="Model", **settings):
    torch.manual_seed(0)
    settings = {"intermediate_size": 32, "initializer_range": 0.2, **SMALL, **settings}
    network = getattr(transformers, f"Bert{kind}")(transformers.BertConfig(**settings))
    return saved(folder, network, transformers.AutoTokenizer.from_pretrained(BERT))


def tiny_vit(folder, kind="ForImageClassification"):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, intermediate_size=32, **SMALL)
    processor = transformers.AutoImageProcessor.from_pretrained(
        DINO, size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}
    )
    return saved(folder, getattr(transformers, f"ViT{kind}")(config), processor)


def photo(seed, size=(300, 260), mode="RGB", kind="JPEG", **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).resize(size).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def photos():
    (sideways := Image.Exif())[0x0112] = 6
    grey, clear = photo(2, (90, 400), "L"), photo(3, (40, 30), "RGBA", "PNG")
    return [photo(0), photo(1, exif=sideways), grey, clear]


def opened(files):
    return [Image.open(io.BytesIO(each)) for each in files]


def spoken(text):
    """Samples at 16 kHz, as SciPy resamples those of a synthetic voice."""
    from scipy import signal

    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    wave = subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", text])
    samples = np.frombuffer(wave[44:], np.int16) / 2**15
    return signal.resample_poly(samples, 16000, 22050).astype(np.float32)


def recording(samples, rate=16000, channels=1, kind="wav", codec="pcm_f32le"):
    import av
    from scipy import signal

    samples = signal.resample_poly(samples, rate, 16000).astype(np.float32)
    layout = "mono" if channels == 1 else "stereo"
    frame = av.AudioFrame.from_ndarray(np.stack([samples] * channels), "fltp", layout)
    frame.rate = rate
    with av.open(file := io.BytesIO(), "w", kind) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()
